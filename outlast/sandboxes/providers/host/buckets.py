"""Bucket mounts: one rclone for each, outside the sandbox, so that the keys stay out."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from outlast.core import programs
from outlast.core.errors import Outage, OutlastError
from outlast.sandboxes.provider import BucketMount
from outlast.sandboxes.providers.host.plan import MountPlan
from outlast.sandboxes.providers.host.supervisor import MOUNT
from outlast.sandboxes.sockets import connect_in

_PASSED_ON = ("PATH", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR")
_FRESH_READS = ("--poll-interval=0", "--dir-cache-time=0s", "--attr-timeout=0s")
# With a delay of zero, rclone would not queue an upload, and so would not retry a failed one.
_UPLOAD_ON_CLOSE = ("--vfs-cache-mode=writes", "--vfs-write-back=1ms", "--vfs-cache-max-age=1m")
_REFUSALS = (
    "directory not found",
    "StatusCode: 301",
    "StatusCode: 400",
    "StatusCode: 401",
    "StatusCode: 403",
)
_PROBE_TIMEOUT_S = 30
_UPLOAD_STARTS_WITHIN_POLLS = 40
"""About half a second. Counted in rclone's answers, so that time in which it did not run is left out."""
_UPLOAD_WAIT_S = 20
"""This is shorter than the silence after which a sandbox counts as lost."""


def point(directory: Path, index: int) -> Path:
    return directory / f"{MOUNT}{index}"


def prepare(directory: Path, mounts: Sequence[BucketMount], *, user: int, shared: bool) -> list[MountPlan]:
    """Check that each bucket can be read, and plan its mount. `shared` lets other users into the mounts."""
    if mounts and not (sys.platform == "linux" and os.access("/dev/fuse", os.W_OK) and _fusermount()):
        raise OutlastError(
            "bad_mount", "a mount needs Linux with /dev/fuse and the fuse3 package; or copy the files instead"
        )
    plans: list[MountPlan] = []
    for index, mount in enumerate(mounts):
        if mount.path.startswith("/") or {"", ".", ".."} & set(mount.path.split("/")):
            raise OutlastError(
                "bad_mount", f"cannot mount at {mount.path!r}: give a path inside the workspace"
            )
        rclone, env, where = str(programs.find("rclone")), _environment(mount), point(directory, index)
        _probe(rclone, mount, env)
        where.mkdir()
        argv = [rclone, "mount", _remote(mount), str(where), *_FRESH_READS, f"--uid={user}", f"--gid={user}"]
        argv += ["--umask=022", f"--cache-dir={where}.cache"]
        if shared:
            argv.append("--allow-other")
        if mount.read_only:
            argv.append("--read-only")
        else:
            argv += [*_UPLOAD_ON_CLOSE, "--rc", f"--rc-addr=unix:///proc/self/cwd/{where.name}.sock"]
        plans.append({"argv": argv, "env": env, "point": str(where)})
    return plans


def failure(mounts: Sequence[BucketMount], part: str, output: str) -> OutlastError:
    mount = mounts[int(part.removeprefix(MOUNT))]
    return OutlastError(
        "bad_mount",
        f"cannot mount s3://{mount.bucket}/{mount.prefix}: {output}; the worker needs the right to use FUSE "
        "(for Docker sandboxes, user_allow_other in /etc/fuse.conf unless it is root)",
    )


def unmount(directory: Path) -> None:
    """Detach what a killed rclone left behind."""
    for name in os.listdir(directory):
        if name.removeprefix(MOUNT).isdigit() and (fusermount := _fusermount()):
            subprocess.run([fusermount, "-uz", directory / name], capture_output=True)


def writable(directory: Path) -> list[Path]:
    return [control.with_suffix("") for control in directory.glob(f"{MOUNT}*.sock")]


def await_uploads(points: Sequence[Path]) -> None:
    """Wait for closed files to reach the bucket. Rclone learns of a `close` only after it has returned."""
    # On an outage the step is retried and joins its command, so it commits only once the files are there.
    deadline = time.monotonic() + _UPLOAD_WAIT_S
    for where in points:
        polls_left = _UPLOAD_STARTS_WITHIN_POLLS
        # A changed file whose upload does not start is still open, and may stay open for ever.
        while polls_left and _has_changed_files(where):
            time.sleep(0.01)
            if time.monotonic() > deadline:
                raise Outage(
                    "mount_upload", "Files are still on their way to a mount's bucket", retry_after=0
                )
            polls_left = _UPLOAD_STARTS_WITHIN_POLLS if _is_uploading(where) else polls_left - 1
        if not polls_left and (failed := _failed_uploads(where)):
            raise Outage("mount_upload", f"{failed[0]!r} cannot be written to its mount's bucket")


def _has_changed_files(where: Path) -> bool:
    for parent, _, names in os.walk(f"{where}.cache/vfsMeta"):
        for name in names:
            try:
                if json.loads(Path(parent, name).read_bytes())["Dirty"]:
                    return True
            except (FileNotFoundError, ValueError):
                return True  # Rclone is writing or removing this record.
    return False


def _is_uploading(where: Path) -> bool:
    return any("dstFs" in transfer for transfer in _ask(where, "core/stats", "transferring"))


def _failed_uploads(where: Path) -> list[str]:
    return [waiting["name"] for waiting in _ask(where, "vfs/queue", "queue") if waiting["tries"]]


def _ask(where: Path, question: str, field: str) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError), connect_in(where.parent, f"{where.name}.sock") as control:
        control.sendall(f"POST /{question} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
        with control.makefile("rb") as answer:
            return json.loads(answer.read().partition(b"\r\n\r\n")[2]).get(field) or []
    return []


def _fusermount() -> str | None:
    return shutil.which("fusermount3")


def _remote(mount: BucketMount) -> str:
    return f":s3:{mount.bucket}/{mount.prefix}"


def _environment(mount: BucketMount) -> dict[str, str]:
    """Keys go in variables, which unlike a command line only their owner can read."""
    options = {
        "RCLONE_CONFIG": os.devnull,
        "RCLONE_CA_CERT": os.environ.get("AWS_CA_BUNDLE"),
        "RCLONE_S3_PROVIDER": "Other" if mount.endpoint else "AWS",
        "RCLONE_S3_ENDPOINT": mount.endpoint,
        "RCLONE_S3_REGION": mount.region,
        "RCLONE_S3_ACCESS_KEY_ID": mount.credentials.get("AWS_ACCESS_KEY_ID"),
        "RCLONE_S3_SECRET_ACCESS_KEY": mount.credentials.get("AWS_SECRET_ACCESS_KEY"),
        "RCLONE_S3_SESSION_TOKEN": mount.credentials.get("AWS_SESSION_TOKEN"),
        "RCLONE_S3_NO_CHECK_BUCKET": "true",
        "RCLONE_USE_SERVER_MODTIME": "true",  # Otherwise a listing costs a request for each file.
    }
    inherited = {name: value for name, value in os.environ.items() if name.upper() in _PASSED_ON}
    return inherited | {name: value for name, value in options.items() if value}


def _probe(rclone: str, mount: BucketMount, env: dict[str, str]) -> None:
    """rclone mounts whatever it is given, so a wrong key or bucket would otherwise show only in use."""
    argv = [rclone, "lsf", f"{_remote(mount)}.outlast-probe/", "--retries=1", "--low-level-retries=1"]
    problem = f"cannot mount s3://{mount.bucket}/{mount.prefix}"
    try:
        done = subprocess.run(argv, env=env, capture_output=True, timeout=_PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise Outage("mount_unreachable", f"{problem}: the store does not answer") from None
    if done.returncode == 0:
        return
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].rpartition("Failed to lsf")[2]
    if any(refusal in cause for refusal in _REFUSALS):
        raise OutlastError(
            "bad_mount", f"{problem}: check the bucket's name, region and keys (rclone{cause})"
        )
    raise Outage("mount_unreachable", f"{problem} (rclone{cause})")

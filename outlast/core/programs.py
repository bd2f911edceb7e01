"""The programs that Outlast runs: from PATH, or else installed once from conda-forge."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from outlast.core.errors import OutlastError

PACKAGES = {
    "bwrap": ("bubblewrap", "0.11.1"),
    "docker-compose": ("docker-compose", "5.5.1"),
    "git": ("git", "2.55.0"),
    "gitea": ("gitea", "1.25.5"),
    "gradle": ("gradle", "9.3.1"),
    "llama-server": ("llama.cpp", "9222"),
    "minio": ("minio-server", "2025.01.20.14.49.07"),
    "postgres": ("postgresql", "18.6"),
    "rclone": ("rclone", "1.73.3"),
    "rg": ("ripgrep", "15.2.0"),
    "sshd": ("openssh", "10.5p1"),
    "weed": ("seaweedfs", "4.18"),
    "temporal": ("temporalio-cli", "1.7.0"),
    "uv": ("uv", "0.12.21"),
}
"""Each program's conda-forge package and version."""

OLDEST = {"bwrap": (0, 8), "git": (2, 38)}
"""A version older than these lacks options that Outlast uses, so the pinned version is installed instead."""


def find(name: str, *, pinned: bool = False) -> Path:
    """The program's path. Blocks while it is installed, which happens once for each user.

    With `pinned`, PATH is not searched.
    """
    on_path = None if pinned else shutil.which(name)
    if on_path and not (name in OLDEST and _is_older(on_path, OLDEST[name])):
        return Path(on_path).absolute()
    if name not in PACKAGES:
        raise OutlastError("missing_program", f"{name} is not on PATH. Install it and try again.")

    from filelock import FileLock

    package, version = PACKAGES[name]
    prefix = user_cache_path("outlast") / "programs" / f"{package}-{version}"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            _install_once(name, prefix)
    except Exception as error:  # rattler's errors share no narrower base
        cause = " ".join(str(error).split())[:300]
        problem = f"{on_path} is too old" if on_path else f"{name} is not on PATH"
        raise OutlastError(
            "missing_program",
            f"{problem}, and {package} {version} could not be installed from conda-forge "
            f"({cause}). Check the network, or install it yourself and put it on PATH.",
        ) from error
    return prefix / "bin" / name


@cache
def _is_older(program: str, oldest: tuple[int, ...]) -> bool:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = tuple(map(int, re.findall(r"\d+", output)))
    return bool(version) and version < oldest


def _install_once(name: str, prefix: Path) -> None:
    # A conda prefix cannot be moved into place, so a marker tells a whole one from an interrupted one.
    complete = prefix / ".complete"
    if complete.exists() and os.access(prefix / "bin" / name, os.X_OK):
        return
    package, version = PACKAGES[name]
    print(f"Installing {package} {version} from conda-forge into {prefix} (once)", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    # `asyncio.run` gets a thread of its own, since the caller's thread may be running an event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _install(f"{package} =={version}", prefix)).result()
    complete.touch()


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)

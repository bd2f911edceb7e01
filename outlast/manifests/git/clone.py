"""Cloning a repository with the user's own git, keeping its token out of files, arguments and errors."""

import os
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from outlast.core.errors import Outage, OutlastError
from outlast.core.text import mask, preview
from outlast.manifests.entries import Git
from outlast.manifests.git import command
from outlast.manifests.paths import missing, shown

TIMEOUT_S = 3600
TOKEN_VARIABLE = "OUTLAST_GIT_TOKEN"

CONFIG = {
    # The files are for a Linux sandbox, whatever this machine prefers.
    "core.autocrlf": "false",
    # A file whose LFS content cannot be fetched stays a pointer, and a notice says so.
    "lfs.skipdownloaderrors": "true",
    "clone.defaultRemoteName": "origin",
    "init.defaultRefFormat": "files",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "http.lowSpeedLimit": "1",
    "http.lowSpeedTime": "60",
}

PASSING_FAULT = re.compile(
    r"could not resolve host|failed to connect|couldn't connect|connection (refused|reset|timed out)"
    r"|returned error: (5\d\d|429)|early EOF|operation too slow",
    re.IGNORECASE,
)


def clone(entry: Git, target: Path) -> None:
    """Check `entry` out into `target`, which must not exist yet."""
    git = Remote(entry)
    depth = [f"--depth={entry.depth}"] if entry.depth else []
    start = ["clone", "--quiet", "--no-local", "--template=", *depth]
    # The remote's address is written into the workspace, and the fetches below run in another directory.
    url = os.path.abspath(local) if os.path.exists(local := os.path.expanduser(entry.url)) else entry.url
    ref = entry.ref
    is_commit = bool(ref and re.fullmatch(r"[0-9a-fA-F]{4,64}", ref))

    if not ref or not (is_commit or ref == "HEAD" or ref.startswith("refs/")):
        git.run(*start, *([f"--branch={ref}"] if ref else []), "--", url, str(target))
        return

    git.run(*start, "--no-checkout", "--", url, str(target))
    inside = ("-C", str(target))
    try:
        git.run(*inside, "fetch", "--quiet", *depth, "--", "origin", ref)
        commit = "FETCH_HEAD"
    except OutlastError:
        if not is_commit:
            raise
        # A server cannot be asked for an abbreviated commit, and some serve only commits that a ref names. So
        # fetch every branch, and look for the commit in them.
        deepen = ["--unshallow"] if (target / ".git" / "shallow").exists() else []
        git.run(
            *inside, "fetch", "--quiet", "--tags", *deepen, "origin", "+refs/heads/*:refs/remotes/origin/*"
        )
        commit = git.run(*inside, "rev-parse", "--verify", f"{ref}^{{commit}}")
    git.run(*inside, "checkout", "--quiet", "--detach", commit, "--")


class Remote:
    """Runs git with the repository's token. `doing` is the verb that its error messages use."""

    def __init__(self, entry: Git, doing: str = "clone") -> None:
        self.doing = doing
        self.source = shown(entry.url) + (f" at {shown(entry.ref)}" if entry.ref else "")
        self.token = entry.token()
        config = dict(CONFIG)
        if self.token:
            # A credential helper for one host, unlike a header, does not follow a redirect to another host.
            # The empty helper turns off the user's own helpers, which would save the token.
            host = urlsplit(entry.url)
            answer = f'printf "username=x-access-token\\npassword=%s\\n" "${TOKEN_VARIABLE}"'
            config["credential.helper"] = ""
            config[f"credential.{host.scheme}://{host.netloc}.helper"] = f"!answer() {{ {answer}; }}; answer"
        self.command = command.command_line(config)
        self.environment = command.environment() | {
            "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file",
            TOKEN_VARIABLE: self.token,
        }

    def run(self, *arguments: str, input: bytes = b"") -> str:
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                env=self.environment,
                input=input,
                capture_output=True,
                timeout=TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise Outage(
                "source_unreachable", f"Git took over {TIMEOUT_S} s to {self.doing} {self.source}."
            ) from None
        if done.returncode == 0:
            return os.fsdecode(done.stdout).strip()
        errors = done.stderr.decode(errors="replace")
        cause = preview(mask(errors, [self.token]), 400)
        if PASSING_FAULT.search(errors):
            raise Outage("source_unreachable", f"Cannot reach {self.source}: {cause}")
        raise missing(
            f"Cannot {self.doing} {self.source} ({cause}). Check the address, the ref and the token."
        )

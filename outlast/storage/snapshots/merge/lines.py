"""Merges three versions of a text file, by `git merge-file`."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

MAX_TEXT_BYTES = 32 * 2**20
TIMEOUT_S = 60
_MAX_CONFLICTS = 127
"""Git's exit code is the number of conflicts up to this. Any other code is an error."""


class MergedText(NamedTuple):
    content: bytes
    has_conflicts: bool


class NotMergeable(Exception):
    """The message says why, as a clause."""


def merge_lines(base: bytes, ours: bytes, theirs: bytes, label: str) -> MergedText:
    if any(b"\0" in content for content in (base, ours, theirs)):
        raise NotMergeable("it is binary")
    versions = {"ours": ours, "base": base, "theirs": theirs}
    with tempfile.TemporaryDirectory(prefix="outlast-merge-") as folder:
        for name, content in versions.items():
            Path(folder, name).write_bytes(content)
        try:
            done = subprocess.run(
                ["git", "merge-file", "--stdout", "-L", "ours", "-L", "base", "-L", label, *versions],
                cwd=folder,
                # No configuration and no repository of the worker's may change the result.
                env={
                    "PATH": os.environ.get("PATH", os.defpath),
                    "GIT_CONFIG_NOSYSTEM": "1",
                    "GIT_DIR": "none",
                },
                capture_output=True,
                timeout=TIMEOUT_S,
            )
        except FileNotFoundError:
            raise NotMergeable("the worker has no git to merge its lines with") from None
        except subprocess.TimeoutExpired:
            raise NotMergeable("merging its lines took too long") from None
    if not 0 <= done.returncode <= _MAX_CONFLICTS:
        raise NotMergeable("git could not merge its lines")
    return MergedText(done.stdout, done.returncode > 0)

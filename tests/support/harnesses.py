"""The real Codex and Claude Code, at the tested versions, from their makers' npm packages. Cached."""

import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from outlast.harnesses import HARNESSES

PACKAGES = {"codex": "@openai/codex", "claude": "@anthropic-ai/claude-code"}


def installed(name):
    """The directory that npm would add to PATH. No script of the package runs."""
    version = HARNESSES[name].tested_version
    cache = user_cache_path("outlast") / "tests" / f"{name}-{version}"
    cache.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{cache}.lock"), tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
        if not cache.exists():
            target = Path(scratch, "prefix")
            quiet = [
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
                "--no-update-notifier",
                "--loglevel=error",
            ]
            subprocess.run(
                ["npm", "install", *quiet, "--prefix", target, f"{PACKAGES[name]}@{version}"], check=True
            )
            target.rename(cache)
    return cache / "node_modules" / ".bin"


def path_with(*names):
    return os.pathsep.join([*(str(installed(name)) for name in names), os.environ["PATH"]])

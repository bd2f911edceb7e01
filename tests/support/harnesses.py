"""The real Codex and Claude Code, at the tested versions, from their makers' npm packages. Cached."""

import os
import subprocess

from outlast.harnesses import HARNESSES
from tests.support.cache import cached

PACKAGES = {"codex": "@openai/codex", "claude": "@anthropic-ai/claude-code"}


def installed(name):
    """The directory that npm would add to PATH. No script of the package runs."""
    version = HARNESSES[name].tested_version

    def install(scratch):
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
        target, package = scratch / "prefix", f"{PACKAGES[name]}@{version}"
        subprocess.run(["npm", "install", *quiet, "--prefix", target, package], check=True)
        return target

    return cached(f"{name}-{version}", install) / "node_modules" / ".bin"


def path_with(*names):
    return os.pathsep.join([*(str(installed(name)) for name in names), os.environ["PATH"]])

"""Find and remove the local sandboxes of a home, whichever deployment made them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outlast.core.settings import Settings
from outlast.sandboxes.providers.host.directory import SandboxDirectory
from outlast.sandboxes.providers.local import LocalProvider


def _names(home):
    return sorted(path.name for path in Path(home, "sandboxes").glob("*/"))


def live_sandboxes(home) -> list[str]:
    return [name for name in _names(home) if SandboxDirectory(Path(home, "sandboxes"), name).is_kept()]


def destroy_sandboxes(home) -> None:
    provider = LocalProvider(Settings(home=home), "any")
    with ThreadPoolExecutor(4) as threads:  # so that async tests can call it too
        list(threads.map(lambda name: asyncio.run(provider.destroy(name)), _names(home)))

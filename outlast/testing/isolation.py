"""A deployment that shares nothing with the user's own: for their tests, and for the demo."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from outlast.core.settings import Settings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.registry import Providers
from outlast.storage.stores import identify, open_store
from outlast.temporal.identity import deployment_id

# Whatever leads to the user's tasks, or sends word of them somewhere.
_SHARED = (
    "TEMPORAL_",
    "OTEL_",
    *(
        f"OUTLAST_{name}"
        for name in ("HOME", "STORE", "TASK_QUEUE", "PROJECT", "CODEC", "WEBHOOK", "METRICS")
    ),
)


@contextmanager
def isolated(
    directory: Path, variables: Mapping[str, str] | None = None, without: tuple[str, ...] = ()
) -> Iterator[None]:
    """Set the environment for a home in `directory`, less the variables that start with one of `without`."""
    before = dict(os.environ)
    for name in before:
        if name.upper().startswith(_SHARED + without):
            del os.environ[name]
    os.environ["OUTLAST_HOME"] = str(directory / "home")
    os.environ["TEMPORAL_CONFIG_FILE"] = str(directory / "no-temporal.toml")
    os.environ.update(variables or {})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


async def destroy_sandboxes(settings: Settings, configs: Iterable[Sandbox]) -> int:
    """Remove all that an isolated deployment has on these providers. Returns how many there were."""
    configs = list(configs)
    deployment = deployment_id(identify(open_store(settings.store_url)), "default", settings.task_queue)
    providers, destroyed = Providers(settings, deployment, configs), 0
    for provider in {providers.get(config.provider_name or settings.sandbox) for config in configs}:
        for sandbox in await provider.list():
            await provider.destroy(sandbox.name)
            destroyed += 1
    return destroyed

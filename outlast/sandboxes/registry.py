"""Finds a provider by its name: among the classes that agents give, or else through an entry point."""

from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points

from pydantic import ValidationError

from outlast.core.contracts import explain
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.provider import Provider

ENTRY_POINT_GROUP = "outlast.sandbox_providers"

# These are listed here, not in the package's metadata, so that using one needs no scan of installed packages.
_BUILT_IN = {
    name: EntryPoint(name, f"outlast.sandboxes.providers.{name}:{attribute}", ENTRY_POINT_GROUP)
    for name, attribute in [
        ("local", "LocalProvider"),
        ("docker", "DockerProvider"),
        ("modal", "ModalProvider"),
        ("e2b", "E2BProvider"),
    ]
}


class Providers:
    """The providers of one deployment. Each is imported, and its SDK with it, when it is first used."""

    def __init__(self, settings: Settings, deployment: str, configs: Iterable[Sandbox] = ()) -> None:
        self._settings, self._deployment = settings, deployment
        self.opened: dict[str, Provider] = {}
        self.take_classes(configs)

    def take_classes(self, configs: Iterable[Sandbox]) -> None:
        """Register the provider classes that these settings name, in place of any given before."""
        self._given: dict[str, type[Provider]] = {}
        for kind in (config.provider for config in configs):
            if not (isinstance(kind, type) and issubclass(kind, Provider)):
                continue
            # Checkpoints hold only the name, so it must lead back to one class.
            if kind.name in _BUILT_IN or self._given.setdefault(kind.name, kind) is not kind:
                message = f"Two sandbox providers are named {kind.name!r}; give {kind.__name__} another name"
                raise OutlastError("bad_provider", message)
            self.opened.pop(kind.name, None)

    def get(self, name: str) -> Provider:
        if name not in self.opened:
            kind = self._given.get(name) or _load(name)
            self.opened[name] = kind(self._settings, self._deployment)
        return self.opened[name]

    def validated(self, config: Sandbox) -> Provider:
        """The provider of such sandboxes. Raises `OutlastError` if it cannot make one."""
        name = config.provider_name or self._settings.sandbox
        provider = self.get(name)
        try:
            provider.Options.model_validate(config.options)
        except ValidationError as error:
            raise OutlastError("bad_sandbox", f"the {name} sandbox's options: {explain(error)}") from None
        provider.validate(config)
        return provider


def open_provider(name: str, settings: Settings, deployment: str) -> Provider:
    """A built-in provider, or one that an installed package declares."""
    return Providers(settings, deployment).get(name)


def _load(name: str) -> type[Provider]:
    known = _BUILT_IN
    if name not in known:
        known = known | {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in known:
        raise OutlastError(
            "unknown_provider",
            f"No sandbox provider is named {name!r}; set OUTLAST_SANDBOX or the agent's `sandbox` "
            f"to one of {', '.join(known)}, or install the package that has it",
        )
    try:
        kind = known[name].load()
    except (ImportError, AttributeError) as error:
        raise OutlastError("bad_provider", f"The sandbox provider {name!r} does not load: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Provider)):
        raise OutlastError("bad_provider", f"{known[name].value} is not a subclass of Provider")
    return kind

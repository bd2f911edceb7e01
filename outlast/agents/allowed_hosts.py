"""The hosts that a person has allowed "always, for this directory".

They are kept in the home, so that neither a repository nor an agent can add one.
"""

from collections.abc import Callable, Collection
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from outlast.core.contracts import explain
from outlast.core.errors import OutlastError

_BY_DIRECTORY = TypeAdapter(dict[str, list[str]])


class AllowedHosts:
    """Directories are given as real paths. What is allowed for one is not allowed for those inside it."""

    def __init__(self, home: Path) -> None:
        self.file = home / "allowed-hosts.json"

    def all(self) -> dict[str, list[str]]:
        try:
            return _BY_DIRECTORY.validate_json(self.file.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValidationError) as error:
            why = error.strerror if isinstance(error, OSError) else explain(error)
            raise OutlastError("bad_file", f"Cannot read {self.file}: {why}") from None

    def of(self, directory: Path) -> list[str]:
        return self.all().get(str(directory), [])

    def allow(self, directory: Path, hosts: Collection[str]) -> None:
        self._change(directory, lambda before: before.union(hosts))

    def withdraw(self, directory: Path, hosts: Collection[str]) -> None:
        self._change(directory, lambda before: before.difference(hosts))

    def _change(self, directory: Path, change: Callable[[set[str]], set[str]]) -> None:
        try:
            self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.file.with_suffix(".lock")):
                changed = self.all() | {str(directory): sorted(change(set(self.of(directory))))}
                draft = self.file.with_suffix(".new")
                draft.write_bytes(_BY_DIRECTORY.dump_json({d: h for d, h in changed.items() if h}, indent=2))
                draft.replace(self.file)
        except OSError as error:
            raise OutlastError("bad_file", f"Cannot write {self.file}: {error.strerror}") from None

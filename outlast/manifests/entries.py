"""The kinds of entry in a manifest. An entry only describes a source, so making one reads nothing."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from outlast.core.errors import OutlastError
from outlast.manifests.paths import invalid, normalize, shown, split_s3, split_s3_folder


@dataclass(frozen=True, kw_only=True)
class Entry:
    description: str = ""
    """Shown to the model beside the path."""


@dataclass(frozen=True)
class Dir(Entry):
    """A directory with these entries in it."""

    children: Mapping[str, Entry] = field(default_factory=dict)


@dataclass(frozen=True)
class File(Entry):
    """A file with this content. Text is written as UTF-8."""

    content: str | bytes = field(repr=False)
    executable: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.content, str | bytes):
            raise invalid("File takes text or bytes. For a file on disk, use Local(path).")


@dataclass(frozen=True)
class Local(Entry):
    """A file or directory of the machine that resolves the manifest.

    A checkout is attached as git sees it. Any other directory is attached without its `.env` files and
    virtual environments.
    """

    path: str | os.PathLike[str]
    mount: bool = field(default=False, kw_only=True)
    """Upload the directory to the S3 store and mount it read-only, so that no sandbox has to copy it."""
    include: Sequence[str | os.PathLike[str]] = field(default=(), kw_only=True)
    """Paths or globs, relative to the directory, to attach even if they would be left out."""
    trusted: bool = field(default=True, kw_only=True)
    """False for a directory from someone else, such as an upload: nothing outside it is then read."""

    def __post_init__(self) -> None:
        # An unset shell variable must not attach the current directory.
        if not os.fspath(self.path) or "\0" in os.fspath(self.path):
            raise invalid("A local path is empty or holds a NUL. Name a file or directory.")
        object.__setattr__(self, "path", Path(os.path.expanduser(self.path)).absolute())
        given = [self.include] if isinstance(self.include, str | os.PathLike) else self.include
        object.__setattr__(self, "include", tuple(map(self._inside, given)))

    def _inside(self, path: str | os.PathLike[str]) -> str:
        relative = os.path.relpath(path, self.path) if os.path.isabs(path) else os.fspath(path)
        if not relative or {"..", ".git"} & set(relative.split("/")):
            raise invalid(f"Cannot include {shown(path)}: name a path in {shown(self.path)}, outside `.git`.")
        return normalize(relative)


@dataclass(frozen=True)
class Git(Entry):
    """A clone of a repository, with its `.git`."""

    url: str
    ref: str | None = None
    """A branch, tag or commit. By default, the repository's default branch."""
    token_env: str | None = field(default=None, kw_only=True)
    """The variable that holds a token for an HTTPS address."""
    depth: int | None = field(default=1, kw_only=True)
    """How many commits of history to fetch; None for all."""

    def __post_init__(self) -> None:
        _check_variable("token_env", self.token_env)
        if not self.url or self.url.startswith("-") or not self.url.isprintable() or _is_helper(self.url):
            raise invalid("A git address is an HTTPS or SSH address, or a local path.")
        if re.match(r"(?i)https?://[^/]*@|[a-z+]+://[^/]*:[^/]*@", self.url):
            raise invalid(
                "A git address with a login in it would leak into the workspace. Use token_env.",
            )
        if self.token_env and not _is_private_channel(self.url):
            raise invalid(f"token_env needs an https:// address, not {shown(self.url)}.")
        if self.ref is not None and not re.fullmatch(r"(?![-+])[^\x00-\x20\x7f~^:?*\[\\]+", self.ref):
            raise invalid(f"{shown(self.ref)} is not a branch, tag or commit.")
        if self.depth is not None and self.depth < 1:
            raise invalid("A git depth is at least 1, or None for the whole history.")

    def token(self) -> str:
        return secret(self.token_env) if self.token_env else ""

    @classmethod
    def github(
        cls,
        repository: str,
        ref: str | None = None,
        *,
        token_env: str | None = None,
        depth: int | None = 1,
        description: str = "",
    ) -> Self:
        """The GitHub repository `owner/name`."""
        if not re.fullmatch(r"[\w-]+/[\w.-]+", repository, re.ASCII):
            raise invalid("Git.github takes 'owner/name'. For an address, use Git(url).")
        url = f"https://github.com/{repository.removesuffix('.git')}.git"
        return cls(url, ref, token_env=token_env, depth=depth, description=description)


@dataclass(frozen=True)
class BucketEntry(Entry):
    """An address on S3 or R2. Whatever is left unset comes from the usual AWS variables and files."""

    url: str
    endpoint: str | None = field(default=None, kw_only=True)
    region: str | None = field(default=None, kw_only=True)
    access_key_env: str | None = field(default=None, kw_only=True)
    secret_key_env: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        split_s3(self.url)
        _check_variable("access_key_env", self.access_key_env)
        _check_variable("secret_key_env", self.secret_key_env)
        if bool(self.access_key_env) != bool(self.secret_key_env):
            raise invalid("Give both access_key_env and secret_key_env, or neither.")
        if self.endpoint is not None and not re.fullmatch(r"https?://[^@?\s]+", self.endpoint):
            raise invalid("An endpoint has the form https://host, with no keys in it.")


@dataclass(frozen=True)
class S3(BucketEntry):
    """A copy of one object, or of all below a prefix."""


@dataclass(frozen=True)
class Mount(BucketEntry):
    """A prefix that appears live in the workspace and is never part of a snapshot."""

    read_only: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        split_s3_folder(self.url)


@dataclass(frozen=True)
class AzureBlob(Entry):
    """A copy of one blob, or of all below a prefix. Needs `outlast[azure]`."""

    container: str
    path: str = ""
    connection_string_env: str = field(default="AZURE_STORAGE_CONNECTION_STRING", kw_only=True)
    """The variable that holds the account's connection string, with a key or a SAS in it."""

    def __post_init__(self) -> None:
        _check_variable("connection_string_env", self.connection_string_env)
        if not re.fullmatch(r"\$?[a-z0-9-]+", self.container):
            raise invalid("AzureBlob takes a container's name, then a path in it.")


def secret(variable: str) -> str:
    """The value of a variable that an entry names."""
    if value := os.environ.get(variable, "").strip():
        return value
    raise OutlastError("missing_secret", f"The manifest needs the variable {variable}. Set it and try again.")


def _check_variable(option: str, name: str | None) -> None:
    # People paste the secret itself here. So the name must be in capitals, and the error does not repeat it.
    if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise invalid(f"{option} takes a variable's name in capitals, not its value.")


def _is_helper(url: str) -> bool:
    """Whether git would hand `url` to a program, as it does with `ext::`."""
    scheme = re.match(r"([A-Za-z0-9+.-]*)(::|://)", url)
    return bool(scheme and (scheme[2] == "::" or scheme[1] not in ("https", "http", "ssh", "git", "file")))


def _is_private_channel(url: str) -> bool:
    return url.startswith("https://") or (
        url.startswith("http://") and urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    )

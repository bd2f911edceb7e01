"""Which repositories a task may have a worker clone."""

import re
from collections.abc import Sequence
from dataclasses import replace

from outlast.core.contracts import GitSource
from outlast.core.errors import OutlastError
from outlast.manifests.entries import Git
from outlast.manifests.git.config import without_login
from outlast.manifests.manifest import Manifest
from outlast.manifests.paths import invalid, shown

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def grants(cloneable: Sequence[str | Git]) -> list[Git]:
    """Check the `cloneable` entries. Each is a repository, or with `/*` all those directly in a folder."""
    entries = [Git(each) if isinstance(each, str) else each for each in cloneable]
    for entry in entries:
        folder = entry.url.removesuffix("/*")
        if "*" in folder or (folder != entry.url and folder.endswith((":", ":/"))):
            raise invalid(f"In {shown(entry.url)}, `*` can only stand for the repository's own name.")
    return entries


def allowed_clone(asked: GitSource, cloneable: Sequence[str | Git]) -> Manifest:
    """A manifest for the repository, with the token and depth of the first grant that covers it."""
    address = _plain(asked.url)
    folder, _, name = address.rpartition("/")
    for grant in grants(cloneable):
        if _plain(grant.url) == address and name != "*":
            url = grant.url
        elif grant.url == f"{folder}/*" and _NAME.fullmatch(name):
            url = asked.url
        else:
            continue
        at = re.split("[/:]", address)[-1]
        return Manifest({at: replace(grant, url=url, ref=asked.ref or grant.ref)})
    message = f"{shown(without_login(asked.url))} is not a repository that the agent lists as `cloneable`."
    raise OutlastError("clone_refused", message)


def _plain(url: str) -> str:
    return url.removesuffix("/").removesuffix(".git").removesuffix("/")

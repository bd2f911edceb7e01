"""What the guest can be asked to do, and what it answers."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from outlast.core.conversation import Image, RelayOutcome


class Shell(BaseModel):
    op: Literal["shell"] = "shell"
    script: str
    timeout_s: float
    workdir: str | None = None
    machine_first: bool = False
    """Whether the machine's programs come before any that earlier commands have put on `PATH`."""


class Read(BaseModel):
    op: Literal["read"] = "read"
    path: str
    offset: int = 1
    """The first line, counted from 1."""
    limit: int | None = None
    column: int = 1
    """The first byte of each line, counted from 1."""


class Write(BaseModel):
    op: Literal["write"] = "write"
    path: str
    content: str


class Edit(BaseModel):
    op: Literal["edit"] = "edit"
    path: str
    old: str
    new: str
    replace_all: bool = False


class ApplyPatch(BaseModel):
    op: Literal["apply_patch"] = "apply_patch"
    patch: str


class ViewImage(BaseModel):
    op: Literal["view_image"] = "view_image"
    path: str


class Sync(BaseModel):
    """Runs nothing, and returns what background processes have changed.

    The workspace token that it starts from stays valid until another one is presented.
    """

    op: Literal["sync"] = "sync"


class Program(BaseModel):
    """How to start a harness. `outlast.harnesses.Harness` explains most fields."""

    paths: Sequence[str]
    """The first that is found is run."""
    arguments: Sequence[str]
    variables: dict[str, str]
    input: str
    files: dict[str, str]
    """The files to write before the start: their content in base64, by path."""
    model_path: str
    tools: Sequence[dict[str, Any]]
    """As an MCP server lists them."""
    session: str
    session_mark: str
    resumes: bool


class ReplyToRelay(BaseModel):
    status: int
    content_type: str
    body: str
    results: Sequence[dict[str, Any]]
    """The results of the reply's calls to the agent's own tools."""
    may_be_abandoned: bool
    """Whether to carry on if the request's sender has hung up. It may be a command, and not the harness."""


class Relay(BaseModel):
    """Lets a harness run until its next model request, or until it exits.

    The reply goes to the request that is waiting. If there is no reply or no such request, the program is
    started.
    """

    op: Literal["relay"] = "relay"
    program: Program
    reply: ReplyToRelay | None
    timeout_s: float


Command = Shell | Relay
"""The operations that run programs, which take time and may use the network."""
Operation = Command | Read | Write | Edit | ApplyPatch | ViewImage | Sync


class Outcome(BaseModel):
    text: str
    """All that the model reads. It is limited in size and masked, and notes any exit code or timeout."""
    ok: bool
    exit_code: int | None = None
    interrupted: bool = False
    """A person stopped the operation, or kept it from starting."""
    image: Image | None = None
    relayed: RelayOutcome | None = None
    skipped_paths: tuple[str, ...] = ()
    """New paths that a snapshot cannot hold, each with the reason."""
    programs: tuple[str, ...] = ()
    """After a sandbox's first operation, the well-known programs that it has."""
    processes_alive: bool = False
    """Whether background processes were running when the changes were read."""
    temporary_files: bool = False
    """Whether the temporary directories may differ from what was last stored of them."""


NPM_CACHES = (".npm/_cacache", ".npm/_logs")


class Environment(BaseModel):
    """What a guest is given once, before its first operation."""

    variables: dict[str, str] = {}
    secrets: dict[str, str] = {}
    """Variables whose values are masked in all output, and stored as placeholders in text files."""
    placeholder_tag: str = ""
    """Only a placeholder with this tag is filled in again."""
    ca_certificates: str = ""
    """PEM text."""
    setup: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    """Workspace paths that are never scanned, restored or removed."""
    home_caches: tuple[str, ...] = (".cache", *NPM_CACHES)
    """Paths of the home that are never scanned, restored or removed."""
    max_files: int
    max_bytes: int

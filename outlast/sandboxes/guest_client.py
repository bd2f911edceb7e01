"""The worker's side of the guest: load a checkpoint into a sandbox, and run an operation there once.

A workspace token is the guest's proof of which checkpoint it holds.
Beside the workspace there are overlays, `HOME` and `TEMPORARY`: each is how a directory differs from what
the image and the setup commands put there. After any exception, close the `Guest` and connect anew.
"""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from outlast.core.errors import OutlastError
from outlast.core.faults import fault_point
from outlast.core.text import clip, preview, well_formed
from outlast.guest import wire
from outlast.guest.toolbox import PROGRAMS
from outlast.sandboxes.errors import Stale as Stale
from outlast.sandboxes.errors import Superseded as Superseded
from outlast.sandboxes.frames import Frame, Frames, garbage
from outlast.sandboxes.operations import Command, Environment, Operation, Outcome
from outlast.sandboxes.provider import Channel, SandboxLost
from outlast.sandboxes.terminal import Terminal
from outlast.sandboxes.transfer import Bridge, decode, encode
from outlast.storage.snapshots.changes import Change

T = TypeVar("T")
Source = Callable[[], Iterable[Change]]
Sink = Callable[[Iterable[Change]], T]

HOME, TEMPORARY = wire.HOME, wire.TEMPORARY

HELLO_TIMEOUT_S = 30.0
WORK_TIMEOUT_S = 600.0
"""How long the guest may take to send the next part of its answer, beyond a command's own timeout."""
MAX_TEXT = 64 * 2**10

_TOKEN = re.compile("[0-9a-f]{32}")
_BASE64 = re.compile("[A-Za-z0-9+/]+={0,2}")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


@dataclass(frozen=True)
class Ran(Generic[T]):
    outcome: Outcome
    workspace_token: str
    """Names the workspace with the stored changes. Sending it in the next request acknowledges them."""
    stored: T
    overlays: dict[str, T]
    """What was stored for each overlay that changed."""


class FromKept(NamedTuple):
    """The changes that turn the kept tree with this label into the wanted workspace."""

    label: str
    changes: Source


class Guest:
    def __init__(self, frames: Frames, guest_id: str) -> None:
        self._frames = frames
        self.guest_id = guest_id
        """A random id, which changes whenever the guest's daemon is started again."""

    @classmethod
    async def connect(cls, channel: Channel) -> "Guest":
        """Greet the guest. The channel is closed if that fails."""
        frames = Frames(channel)
        try:
            await frames.send(wire.frame({"type": "hello"}))
            hello = _expect(await frames.receive(_in(HELLO_TIMEOUT_S)), "hello")
            if hello.message.get("version") != wire.VERSION:
                raise SandboxLost("The sandbox was made by another version of Outlast.")
            return cls(frames, _token(hello, "guest_id"))
        except BaseException:
            await frames.close()
            raise

    async def load(
        self,
        *,
        step: int,
        workspace_token: str,
        changes: Source,
        environment: Environment,
        overlays: Mapping[str, Source] | None = None,
        over: str | None = None,
        prepared_home: Source | None = None,
        undo_setup: Callable[[Iterable[Change]], Iterable[Change]] | None = None,
        label: str = "",
        from_kept: FromKept | None = None,
    ) -> None:
        """Load a checkpoint, which the guest will know as `workspace_token`.

        If `over` is None, the sandbox is new, and its setup commands run. Otherwise `changes` apply on top of
        the state that `over` names. Nothing is loaded if the guest already holds `workspace_token`, or its
        last operation began from there.

        `overlays` and the arguments after `over` apply only to a new sandbox. `prepared_home` is written
        before the setup commands run, and no overlay repeats it. `undo_setup` is given what the setup
        commands changed, and returns the changes that undo it. With a `label`, the provider may keep the
        workspace for a later sandbox. `from_kept` replaces `changes` if the guest finds that kept tree
        unchanged.
        """
        overlays = overlays or {}
        request = {
            "step": step,
            "workspace_token": workspace_token,
            "over": over,
            "label": label,
            "kept": from_kept.label if from_kept else None,
            "prepared_home": bool(prepared_home),
            "overlays": list(overlays),
            "environment": environment.model_dump(),
        }
        patience = WORK_TIMEOUT_S + wire.SETUP_TIMEOUT_S * len(environment.setup)
        await self._frames.send(wire.frame({"type": "load", "undo_setup": bool(undo_setup), **request}))
        answer = _expect(await self._frames.receive(_in(patience)), "send", "done")
        if answer.type == "done":
            return
        if from_kept and answer.message.get("kept"):
            changes = from_kept.changes
        await self._upload(wire.WORKSPACE, changes, environment)
        if prepared_home and over is None:
            _expect(await self._frames.receive(_in(patience)), "send")
            await self._upload(HOME, prepared_home, environment)
        if undo_setup and over is None:
            first = await self._frames.receive(_in(patience))
            stored, _ = await self._download(first, {wire.WORKSPACE: undo_setup}, last="send")
            await self._upload(wire.WORKSPACE, lambda: stored[wire.WORKSPACE], environment)
        for name, source in overlays.items() if over is None else ():
            _expect(await self._frames.receive(_in(patience)), "send")
            await self._upload(name, source, environment)
        _expect(await self._frames.receive(_in(patience)), "done")

    async def run(
        self,
        *,
        step: int,
        holds: str,
        operation: Operation,
        store: Sink[T],
        on_output: Callable[[str], None],
        secrets: Mapping[str, str] | None = None,
        overlays: Mapping[str, Sink[T]] | None = None,
    ) -> Ran[T]:
        """Start the operation, or join it if this step has started it already, and store what it changed.

        `store` takes the changes to the workspace. Of the overlays, only those in `overlays` are read.
        """
        overlays = overlays or {}
        request = {"type": "run", "step": step, "holds": holds, "operation": operation.model_dump()}
        await self._frames.send(wire.frame({**request, "secrets": secrets or {}, "overlays": list(overlays)}))
        fault_point("command.sent", step)
        deadline = _in(WORK_TIMEOUT_S + (operation.timeout_s if isinstance(operation, Command) else 0))
        while (frame := await self._frames.receive(deadline)).type == "output":
            text = frame.message.get("text")
            if not isinstance(text, str) or len(text) > 2 * MAX_TEXT:
                raise garbage("output is malformed")
            on_output(well_formed(text))
        model_request = bytearray()
        while frame.type == "request":
            model_request += frame.data
            if len(model_request) > wire.MAX_REQUEST_BYTES:
                raise garbage("a model request is too long")
            frame = await self._frames.receive(deadline)
        stored, done = await self._download(frame, {wire.WORKSPACE: store, **overlays}, last="done")
        return Ran(
            _outcome(done, model_request), _token(done, "workspace_token"), stored.pop(wire.WORKSPACE), stored
        )

    async def interrupt(self, step: int) -> None:
        """Stop that step's operation, or keep it from starting. `run` still returns what it did."""
        await self._frames.send(wire.frame({"type": "interrupt", "step": step}))
        _expect(await self._frames.receive(_in(HELLO_TIMEOUT_S)), "done")

    def terminal(self) -> Terminal:
        """A terminal for a person's command. The guest then takes no more requests on this connection."""
        return Terminal(self._frames)

    async def close(self) -> None:
        await self._frames.close()

    async def _upload(self, tree: str, changes: Source, environment: Environment) -> None:
        bridge = Bridge()

        def upload() -> None:
            for frame in wire.batches(encode(tree, changes(), environment), tree):
                bridge.wait(self._frames.send(frame))

        await bridge.run(upload)
        await self._frames.send(wire.frame({"type": "end"}))

    async def _download(
        self, first: Frame, sinks: Mapping[str, Sink[T]], last: str
    ) -> tuple[dict[str, T], Frame]:
        """Store the guest's changes to each tree, and return the frame of type `last` that ends them."""

        async def receive() -> Frame:
            return _expect(await self._frames.receive(_in(WORK_TIMEOUT_S)), "changes", last)

        # Most steps change little. For those, reading the last frame here means that the storing thread never
        # has to wait for the event loop.
        ahead = [_expect(first, "changes", last)]
        if first.type == "changes" and first.size < wire.BATCH_BYTES:
            ahead.append(await receive())
        bridge = Bridge()
        done: Frame | None = None

        def frames() -> Iterator[Frame]:
            nonlocal done
            while (frame := ahead.pop(0) if ahead else bridge.wait(receive())).type == "changes":
                yield frame
            done = frame

        def download() -> dict[str, T]:
            stored: dict[str, T] = {}
            for tree, batches in groupby(frames(), lambda frame: str(frame.message.get("tree"))):
                if tree not in sinks or tree in stored:
                    raise garbage("it sent changes that were not asked for")
                changes = decode(batches)
                stored[tree] = sinks[tree](changes)
                for _ in changes:  # Skip whatever the sink did not read.
                    pass
            if wire.WORKSPACE not in stored:
                stored[wire.WORKSPACE] = sinks[wire.WORKSPACE](iter(()))
            return stored

        stored = await bridge.run(download)
        if done is None:
            raise SandboxLost("The sandbox's changes broke off.")
        return stored, done


def _in(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds


def _expect(frame: Frame, *types: str) -> Frame:
    if frame.type in types:
        return frame
    if frame.type != "refused":
        raise garbage(f"a frame of type {preview(frame.type)!r} is out of place")
    kind, message = frame.message.get("kind"), preview(str(frame.message.get("message")), 2000)
    if kind == "stale":
        raise Stale(message)
    if kind == "superseded":
        raise Superseded(message)
    if kind in ("setup_failed", "workspace_limit", "bad_snapshot", "restore_failed"):
        raise OutlastError(kind, message)
    raise SandboxLost(f"The sandbox's guest failed: {message}")


def _token(frame: Frame, name: str) -> str:
    token = frame.message.get(name)
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        raise garbage(f"its {name} is malformed")
    return token


def _outcome(done: Frame, model_request: bytearray) -> Outcome:
    try:
        fields = dict(done.message["outcome"])
        fields["text"] = clip(well_formed(fields["text"]), MAX_TEXT)
        fields["skipped_paths"] = tuple(
            preview(clip(line, 300), 400) for line in fields["skipped_paths"][:50]
        )
        fields["programs"] = [name for name in PROGRAMS if name in fields.get("programs", ())]
        if "headers" in fields.get("relayed", ()):
            fields["relayed"]["request"] = model_request.decode(errors="replace")
        outcome = Outcome.model_validate(fields)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise garbage("an outcome is malformed") from None
    image = outcome.image
    if image and not (image.media_type in _IMAGE_TYPES and _BASE64.fullmatch(image.base64)):
        raise garbage("an image is malformed")
    if not 0 <= (outcome.exit_code or 0) <= 255:
        raise garbage("an exit code is malformed")
    return outcome

"""Serves the worker's requests, and keeps the journal that makes an operation happen once."""

from __future__ import annotations

import json
import os
import socket
import threading
from contextlib import contextmanager, suppress

from . import wire
from .output import OutputStream
from .shell import ShellRunner
from .wire import Refusal
from .workspace import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from .change_set import ChangeSet
    from .wire import Item, Message

PATIENCE_S = 2
"""How long a request waits for another connection's transfer, whose worker may be frozen."""


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        self.busy = False
        self._peer = peer
        self._reader = peer.makefile("rb")
        self._sending = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def receive(self) -> tuple[Message, bytes]:
        head, data = wire.LENGTHS.unpack(self._read(wire.LENGTHS.size))
        return json.loads(self._read(head)), self._read(data)

    def items(self) -> Iterator[Item]:
        while True:
            message, data = self.receive()
            if message["type"] == "end":
                return
            yield from wire.unbatch(message, data)

    def send(self, frame: bytes) -> None:
        with self._sending:
            self._peer.sendall(frame)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        self.hang_up()
        with self._sending:
            self._reader.close()
            self._peer.close()

    def _read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise ConnectionError("the worker hung up")
        return data

    def _keep_alive(self) -> None:
        with suppress(OSError):
            while not self._closed.wait(wire.KEEP_ALIVE_S):
                if self.busy:
                    self.send(wire.frame({"type": "alive"}))


class LastOperation:
    """The last operation, kept until the worker shows that its result is in a checkpoint."""

    def __init__(self, step: int, began_from: str, operation: Message) -> None:
        self.step = step
        self.began_from = began_from
        self.operation = operation
        self.live = OutputStream()
        self.outcome: Message = {}
        # By workspace token. Any of them may be the one that reached the store first.
        self.change_sets: dict[str, ChangeSet] = {}

    def is_for(self, step: int, holds: str, operation: Message) -> bool:
        """A step may start before its parent is committed, so its number alone does not identify it."""
        return (self.step, self.began_from, self.operation) == (step, holds, operation)


class Daemon:
    def __init__(self, root: str, state_dir: str) -> None:
        self._guest_id = os.urandom(16).hex()
        self._workspace = Workspace(root)
        self._shell = ShellRunner(root, state_dir)
        self._workspace_token: str | None = None
        self._journal: LastOperation | None = None
        self._unfinished_load: tuple[str | None, str] | None = None
        self._highest_step = -1
        self._step_lock = threading.Lock()
        self._lock = threading.Lock()
        self._transferring: Connection | None = None

    def serve(self, listener: socket.socket) -> None:
        while True:
            peer, _ = listener.accept()
            try:
                threading.Thread(target=self._converse, args=(Connection(peer),), daemon=True).start()
            except RuntimeError:  # Commands have used up the sandbox's processes.
                peer.close()

    def _converse(self, connection: Connection) -> None:
        handlers = {"hello": self._hello, "load": self._load, "run": self._run}
        try:
            while True:
                request, _ = connection.receive()
                connection.busy = True
                try:
                    answer = handlers[request["type"]](connection, request)
                except Refusal as refusal:
                    answer = {"type": "refused", "kind": refusal.kind, "message": str(refusal)}
                connection.busy = False
                connection.send(wire.frame(answer))
        except Exception as error:
            with suppress(OSError):
                connection.send(
                    wire.frame({"type": "refused", "kind": "fault", "message": repr(error)[:500]})
                )
        finally:
            connection.close()

    def _hello(self, connection: Connection, request: Message) -> Message:
        return {"type": "hello", "version": wire.VERSION, "guest_id": self._guest_id}

    def _load(self, connection: Connection, request: Message) -> Message:
        workspace_token, over, environment = (
            request["workspace_token"],
            request["over"],
            request["environment"],
        )
        with self._turn(request["step"]):
            if self._holds(workspace_token) or (
                self._journal and self._journal.began_from == workspace_token
            ):
                return {"type": "done"}
            if over is None:
                if self._workspace_token or self._journal:
                    raise Refusal("stale", "The sandbox holds another checkpoint.")
            elif not self._holds(over) and self._unfinished_load != (over, workspace_token):
                raise Refusal("stale", "The sandbox does not hold the checkpoint to load over.")
            self._workspace_token, self._journal = None, None
            self._unfinished_load = (over, workspace_token)
            self._shell.configure(environment)
            self._workspace.configure(environment)
            with self._transfer(connection):
                connection.send(wire.frame({"type": "send"}))
                self._restore(connection.items(), fresh=over is None)
            for command in environment["setup"] if over is None else ():
                self._shell.set_up(command)
            if over is None and request["undo_setup"]:
                with self._transfer(connection):
                    self._workspace.commit(self._send_changes(connection))
                    connection.send(wire.frame({"type": "send"}))
                    self._restore(connection.items(), fresh=False)
            self._workspace_token, self._unfinished_load = workspace_token, None
        return {"type": "done"}

    def _restore(self, items: Iterator[Item], fresh: bool) -> None:
        from .restore import restore

        try:
            restore(self._workspace, items, fresh)
        except OSError as error:
            for _ in items:  # The worker listens only once it has sent everything.
                pass
            raise Refusal("restore_failed", f"The workspace cannot be written: {error}") from error

    def _run(self, connection: Connection, request: Message) -> Message:
        step, holds, operation = request["step"], request["holds"], request["operation"]
        with self._turn(step):
            journal = self._journal
            if not (journal and journal.is_for(step, holds, operation)):
                if not self._holds(holds):
                    raise Refusal("stale", "The sandbox holds another checkpoint.")
                self._shell.take_secrets(request["secrets"])  # They may have been rotated.
                journal = LastOperation(step, holds, operation)
                threading.Thread(target=self._perform, args=(journal, operation), daemon=True).start()
                self._journal = journal
                if operation["op"] != "sync":  # A sync changes nothing, so the old token stays good.
                    self._workspace_token = None
        for text in journal.live.follow():
            connection.send(wire.frame({"type": "output", "text": text}))
        with self._turn(step), self._transfer(connection):
            if self._journal is not journal:
                raise Refusal("superseded", "Another worker has finished this step.")
            change_set = self._send_changes(connection)
            workspace_token = os.urandom(16).hex()
            journal.change_sets[workspace_token] = change_set
        skipped_paths = [self._shell.masker().mask(line) for line in change_set.news()]
        return {
            "type": "done",
            "workspace_token": workspace_token,
            "outcome": dict(
                journal.outcome,
                skipped_paths=skipped_paths,
                processes_alive=bool(self._shell.children.alive()),
            ),
        }

    def _send_changes(self, connection: Connection) -> ChangeSet:
        change_set = self._workspace.collect(self._shell.children.may_be_alive())
        try:
            for frame in wire.batches(change_set.items()):
                connection.send(frame)
        finally:
            change_set.close()
        return change_set

    def _perform(self, journal: LastOperation, operation: Message) -> None:
        masker = self._shell.masker()
        try:
            if operation["op"] == "shell":
                journal.outcome = self._shell.run(f"step-{journal.step}", operation, journal.live)
            elif operation["op"] == "sync":
                journal.outcome = {"text": "", "ok": True}
            else:
                from .files import perform

                journal.outcome = perform(self._workspace.root, operation, masker)
        except Exception as error:
            reason = str(error) or type(error).__name__
            journal.outcome = {"text": masker.mask(f"Error: {reason}")[:2000], "ok": False}
        finally:
            journal.live.finish()

    def _holds(self, workspace_token: str) -> bool:
        """Presenting a collection's workspace token acknowledges it."""
        if self._journal and workspace_token in self._journal.change_sets:
            self._workspace.commit(self._journal.change_sets[workspace_token])
            self._workspace_token, self._journal = workspace_token, None
        return self._workspace_token == workspace_token

    @contextmanager
    def _turn(self, step: int) -> Iterator[None]:
        self._admit(step)
        while not self._lock.acquire(timeout=PATIENCE_S):
            self._admit(step)
            if stuck := self._transferring:
                stuck.hang_up()
        try:
            self._admit(step)
            yield
        finally:
            self._lock.release()

    def _admit(self, step: int) -> None:
        with self._step_lock:
            if step < self._highest_step:
                raise Refusal("superseded", f"The sandbox has gone on to step {self._highest_step}.")
            self._highest_step = step

    @contextmanager
    def _transfer(self, connection: Connection) -> Iterator[None]:
        self._transferring = connection
        try:
            yield
        finally:
            self._transferring = None

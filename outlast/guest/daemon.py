"""Serves the worker's requests. A retried step joins the last operation instead of running it again."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import contextmanager, suppress

from . import wire
from .connection import Connection
from .disk import Disk
from .environment import Environment
from .inventory import InventoryFile
from .output import OutputStream
from .restore import restore
from .secrets import Secrets
from .shell import Interrupt, ShellRunner
from .toolbox import PROGRAMS
from .wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from .change_set import ChangeSet
    from .relay import Relay
    from .wire import Item, Message

SKIPPED_PATHS_LISTED = 20
LOCK_TIMEOUT_S = 2
"""How long a request waits for another connection's transfer, whose worker may be frozen."""


class LastOperation:
    """The last operation, kept until the worker shows that its result is in a checkpoint."""

    def __init__(self, step: int, began_from: str, operation: Message) -> None:
        self.step = step
        self.began_from = began_from
        self.operation = operation
        self.live = OutputStream()
        self.outcome: Message = {}
        self.model_request = b""
        # Each worker that reads the changes gets its own workspace token, which is the key here. The guest
        # cannot know which of the readings reaches the store first.
        self.change_sets: dict[str, list[ChangeSet]] = {}

    def is_for(self, step: int, holds: str, operation: Message) -> bool:
        """Whether a request is a retry of this operation.

        A step may start before its parent is committed, so its number alone does not identify it.
        """
        # The program is not compared. A harness's instructions come from a function of the app, which may
        # give each worker a different text.
        is_same = {**self.operation, "program": None} == {**operation, "program": None}
        return is_same and (self.step, self.began_from) == (step, holds)


class Daemon:
    def __init__(self, environment: Environment, inventory_fd: int | None) -> None:
        self._guest_id = os.urandom(16).hex()
        self._environment = environment
        self._secrets = Secrets()
        self._shell = ShellRunner(environment, self._secrets)
        self._disk = Disk(environment, self._secrets, self._shell.children)
        self._inventory = InventoryFile(inventory_fd, self._disk.workspace)
        self._workspace_token: str | None = None
        self._first_token: str | None = None
        self._last: LastOperation | None = None
        self._relay: Relay | None = None
        self._unfinished_load: tuple[str | None, str] | None = None
        self._highest_step = -1
        self._interrupt = Interrupt(-1)
        self._step_lock = threading.Lock()
        self._lock = threading.Lock()
        self._transferring: Connection | None = None

    def serve(self, listener: socket.socket, abandoned_after_s: float | None) -> None:
        """Returns once no worker has been connected for `abandoned_after_s`."""
        connections: list[Connection] = []
        attended_at = time.monotonic()
        listener.settimeout(abandoned_after_s and abandoned_after_s / 10)
        while abandoned_after_s is None or time.monotonic() - attended_at < abandoned_after_s:
            with suppress(socket.timeout):
                peer, _ = listener.accept()
                try:
                    connections.append(Connection(peer))
                    threading.Thread(target=self._converse, args=(connections[-1],), daemon=True).start()
                except RuntimeError:  # Commands have used up the sandbox's processes.
                    peer.close()
            if connections:
                attended_at = time.monotonic()
            connections = [connection for connection in connections if connection.is_open()]

    def _converse(self, connection: Connection) -> None:
        handlers = {
            "hello": self._hello,
            "load": self._load,
            "run": self._run,
            "interrupt": self._request_interrupt,
        }
        try:
            while True:
                request, _ = connection.receive()
                connection.busy = True
                if request["type"] == "attach":
                    from .terminal import attach

                    self._inventory.close()
                    return attach(connection, request, self._environment, self._shell.children)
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

    def _request_interrupt(self, connection: Connection, request: Message) -> Message:
        """Stop the step's operation. If the operation has not arrived yet, it will not be started."""
        self._refuse_if_superseded(request["step"])
        self._interrupt_of(request["step"]).request()
        return {"type": "done"}

    def _interrupt_of(self, step: int) -> Interrupt:
        with self._step_lock:
            if self._interrupt.step != step:
                self._interrupt = Interrupt(step)
            return self._interrupt

    def _load(self, connection: Connection, request: Message) -> Message:
        workspace_token, over = request["workspace_token"], request["over"]
        with self._exclusive(request["step"]):
            if self._holds(workspace_token) or (self._last and self._last.began_from == workspace_token):
                return {"type": "done"}
            if over is None:
                if self._workspace_token or self._last:
                    raise Refusal("stale", "The sandbox holds another checkpoint.")
            elif not self._holds(over) and self._unfinished_load != (over, workspace_token):
                raise Refusal("stale", "The sandbox does not hold the checkpoint to load over.")
            self._workspace_token, self._last = None, None
            self._unfinished_load = (over, workspace_token)
            self._configure(request["environment"])
            if over is None:
                self._restore_workspace(connection, request)
                self._set_up(connection, request)
                self._first_token = workspace_token
            else:
                with self._receiving(connection) as items:
                    restore(self._disk.workspace, items, self._secrets, fresh=False)
            self._workspace_token, self._unfinished_load = workspace_token, None
        return {"type": "done"}

    def _configure(self, settings: Message) -> None:
        self._environment.configure(settings)
        self._disk.configure(settings)
        self._secrets.tag = settings["placeholder_tag"]
        self._take_secrets(settings["secrets"])

    def _take_secrets(self, secrets: dict[str, str]) -> None:
        self._environment.variables.update(secrets)
        self._secrets.add(secrets)

    def _restore_workspace(self, connection: Connection, request: Message) -> None:
        """Restore into an empty tree, or over a kept tree if it has the label that the worker expects."""
        kept, label = self._inventory.take_label() == request["kept"], request["label"]
        with self._receiving(connection, kept=kept) as items:
            workspace, secrets = self._disk.workspace, self._secrets
            is_exact = restore(workspace, items, secrets, fresh=True, kept=kept, for_inventory=bool(label))
        self._inventory.record(label if is_exact else "", from_empty=not kept)
        self._inventory.close()

    def _set_up(self, connection: Connection, request: Message) -> None:
        """Run the setup commands, and only then restore the overlays, so that setup always finds the same
        home.
        """
        if request["prepared_home"]:
            with self._receiving(connection) as items:
                self._disk.restore_prepared_home(items)
        for command in request["environment"]["setup"]:
            self._shell.set_up(command)
        if request["undo_setup"]:
            with self._transfer(connection):
                [by_setup] = self._disk.send_changes((), connection.send)
            by_setup.commit()
            with self._receiving(connection) as items:
                restore(self._disk.workspace, items, self._secrets, fresh=False)
        self._disk.take_bases()
        for name in request["overlays"]:
            with self._receiving(connection) as items:
                self._disk.overlays[name].restore(items, self._secrets)

    @contextmanager
    def _receiving(self, connection: Connection, kept: bool = False) -> Iterator[Iterator[Item]]:
        with self._transfer(connection):
            connection.send(wire.frame({"type": "send", "kept": kept}))
            items = connection.items()
            try:
                yield items
            except OSError as error:
                for _ in items:  # The worker reads our answer only after it has sent everything.
                    pass
                raise Refusal("restore_failed", f"The sandbox's files cannot be written: {error}") from error

    def _run(self, connection: Connection, request: Message) -> Message:
        step, holds, operation = request["step"], request["holds"], request["operation"]
        with self._exclusive(step):
            last = self._last
            if not (last and last.is_for(step, holds, operation)):
                if not self._holds(holds):
                    raise Refusal("stale", "The sandbox holds another checkpoint.")
                self._take_secrets(request["secrets"])  # They may have been rotated.
                last = LastOperation(step, holds, operation)
                threading.Thread(target=self._perform, args=(last, operation), daemon=True).start()
                self._last = last
                if operation["op"] != "sync":  # A sync changes nothing, so the old token stays good.
                    self._workspace_token = None
        for text in last.live.follow():
            connection.send(wire.frame({"type": "output", "text": text}))
        for chunk in wire.in_chunks([last.model_request]):
            connection.send(wire.frame({"type": "request"}, chunk))
        with self._exclusive(step), self._transfer(connection):
            if self._last is not last:
                raise Refusal("superseded", "Another worker has finished this step.")
            change_sets = self._disk.send_changes(request["overlays"], connection.send)
            workspace_token = os.urandom(16).hex()
            last.change_sets[workspace_token] = change_sets
            outcome = {
                **last.outcome,
                "skipped_paths": self._skipped_paths(change_sets),
                "programs": self._programs(last),
                "processes_alive": self._has_background_processes(),
                "temporary_files": self._disk.has_unsaved_temporary_files(saved=request["overlays"]),
            }
        return {"type": "done", "workspace_token": workspace_token, "outcome": outcome}

    def _has_background_processes(self) -> bool:
        """Whether a process is running that a new sandbox would lack.

        The harness's own process session does not count, since a harness can be resumed. The harness's
        commands run in other sessions.
        """
        harness = self._relay and self._relay.pid
        return any(process.session != harness for process in self._shell.children.alive())

    def _programs(self, last: LastOperation) -> list[str]:
        """The installed programs. Only the sandbox's first operation lists them, for the model."""
        is_first = last.began_from == self._first_token
        return [name for name in PROGRAMS if self._environment.find(name)] if is_first else []

    def _skipped_paths(self, change_sets: list[ChangeSet]) -> list[str]:
        lines = [
            f"{path if change_set.tree is self._disk.workspace else f'{change_set.tree.root}/{path}'} ({why})"
            for change_set in change_sets
            for path, why in sorted(change_set.newly_skipped().items())
        ]
        more = len(lines) - SKIPPED_PATHS_LISTED
        listed = lines[:SKIPPED_PATHS_LISTED] + [f"and {more:,} more"] * (more > 0)
        return [self._secrets.masker().mask(line) for line in listed]

    def _perform(self, last: LastOperation, operation: Message) -> None:
        try:
            interrupt = self._interrupt_of(last.step)
            if operation["op"] == "sync":
                last.outcome = {"text": "", "ok": True}
            elif interrupt.is_requested:
                last.outcome = {"text": "Not run: a person interrupted.", "ok": False, "interrupted": True}
            elif operation["op"] == "shell":
                last.outcome = self._shell.run(f"step-{last.step}", operation, last.live, interrupt)
            elif operation["op"] == "relay":
                from .relay import Relay

                self._relay = self._relay or Relay(self._environment, self._secrets, self._shell.children)
                last.outcome, last.model_request = self._relay.run(operation, interrupt)
            else:
                from .files import perform

                last.outcome = perform(operation, self._environment, self._secrets)
        except Exception as error:
            reason = str(error) or type(error).__name__
            last.outcome = {"text": self._secrets.masker().mask(f"Error: {reason}")[:2000], "ok": False}
        finally:
            last.live.finish()

    def _holds(self, workspace_token: str) -> bool:
        """Whether the files are in the state that the token names.

        A worker that presents the token of some changes has stored them, so this commits them to the index.
        """
        if self._last and workspace_token in self._last.change_sets:
            for change_set in self._last.change_sets[workspace_token]:
                change_set.commit()
            self._workspace_token, self._last = workspace_token, None
        return self._workspace_token == workspace_token

    @contextmanager
    def _exclusive(self, step: int) -> Iterator[None]:
        """Let one request at a time use the files. A waiting request breaks off a stalled transfer."""
        self._refuse_if_superseded(step)
        while not self._lock.acquire(timeout=LOCK_TIMEOUT_S):
            self._refuse_if_superseded(step)
            if stuck := self._transferring:
                stuck.hang_up()
        try:
            self._refuse_if_superseded(step)
            yield
        finally:
            self._lock.release()

    def _refuse_if_superseded(self, step: int) -> None:
        with self._step_lock:
            if step < self._highest_step:
                raise Refusal("superseded", f"The sandbox has gone on to step {self._highest_step}.")
            self._highest_step = step

    @contextmanager
    def _transfer(self, connection: Connection) -> Iterator[None]:
        """Marks the connection as one that `_exclusive` may hang up on."""
        self._transferring = connection
        try:
            yield
        finally:
            self._transferring = None

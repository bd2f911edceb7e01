"""What steps tell the tracer. This one does nothing; `traces.py` has the one that sends spans."""

from collections.abc import Iterator
from contextlib import contextmanager

from outlast.core.contracts import Usage
from outlast.core.conversation import Reply, ToolCall
from outlast.models.base import CompletionRequest
from outlast.models.endpoint import Endpoint
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.loaded import LoadedCheckpoint


class Span:
    def charged(self, usage: Usage) -> None:
        pass

    def replied(self, request: CompletionRequest, reply: Reply) -> None:
        pass

    def returned(self, result: CallResult | None) -> None:
        """`result` is None for a call that is still waiting.

        Such a call gets its span when it has a result.
        """


class Tracer:
    """Each method takes the checkpoint that the work follows."""

    is_on = False

    @contextmanager
    def chat(self, head: LoadedCheckpoint, endpoint: Endpoint) -> Iterator[Span]:
        yield Span()

    @contextmanager
    def tool(self, head: LoadedCheckpoint, call: ToolCall) -> Iterator[Span]:
        yield Span()

    def agent_ended(self, head: LoadedCheckpoint, error: str | None = None) -> None:
        """Called at a handoff, and at the end of a run."""

"""What follows from the result of a harness's tool step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outlast.agents import prompts
from outlast.core.contracts import Failure
from outlast.core.conversation import Message, ProgramRequest, RelayOutcome, Reply, ToolResult, UserMessage
from outlast.core.errors import OutlastError
from outlast.core.text import mask, preview, warning_line
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.steps.harness import requests
from outlast.engine.steps.harness.operation import MAX_RESUMES, harness_of
from outlast.harnesses.apis import APIS
from outlast.storage.checkpoints.checkpoint import CallResult, Relayed, StepKind
from outlast.storage.checkpoints.state import TaskState

HARNESS_FAILED = "harness_failed"
MAX_STARTS = 2 * MAX_RESUMES
"""How often a program may be started with no reply of the model in between."""


@dataclass(frozen=True)
class Taken:
    state: TaskState
    messages: tuple[Message, ...] = ()
    relayed: Relayed | None = None
    kind: StepKind = "tool"
    summary: str | None = None
    """The checkpoint's summary. None means the call's own summary."""


def take(ctx: StepContext, result: CallResult) -> Taken:
    return _Taking(ctx, result).taken()


class _Taking:
    def __init__(self, ctx: StepContext, result: CallResult) -> None:
        self._ctx, self._result, self._harness = ctx, result, harness_of(ctx)
        self._program = transitions.harness_state(self._harness, ctx.state)
        self._title, self._context = self._harness.title, ctx.head.context
        self._open_calls = transitions.open_calls(self._context)
        self._warnings: list[str] = []
        self._notices = transitions.unread_notices(ctx.state, result)
        """Notices that the model has yet to read. They go with the next result, perhaps in a later step."""

    def taken(self) -> Taken:
        result, pending = self._result, self._ctx.state.pending[0]
        if pending.source == "call":
            return self._after_decision(pending.index)
        # A step that was undone has no workspace, and the program's session went back with the files.
        outcome = result.relayed if result.workspace else None
        if outcome is None:
            return self._withheld(result.text)
        if not outcome.handed_over:
            model = self._ctx.agent.model_config.name
            self._program = self._program.but(starts=self._program.starts + 1, model=model)
        if outcome.missing:
            return self._after_missing(outcome.missing)
        request = self._ctx.head.relayed.then(result.request).request if result.request else None
        if request is None:
            return self._after_exit(outcome)
        if self._program.phase == "answered" and not outcome.handed_over:
            return self._after_resume(request)
        return self._after_request(request)

    def _after_decision(self, index: int) -> Taken:
        """An approved built-in call runs with the rest of its reply. A refused one withholds the reply."""
        ctx, result = self._ctx, self._result
        if result.outcome != "ran":
            refused = ctx.head.reply.calls[index].id
            texts = {call: result.text if call == refused else prompts.WITHHELD for call in self._open_calls}
            results = [ToolResult(call_id=call, text=text, is_error=True) for call, text in texts.items()]
            return self._finished(results, phase="idle")
        approved = self._program.approved | ({index: result.decision} if result.decision else {})
        program = self._program.but(approved=approved, approved_at=ctx.step)
        state = ctx.state.but(pending=ctx.state.pending[1:], harness=program)
        return Taken(state, summary=f"approved: {ctx.state.pending[0].summary}")

    def _after_request(self, request: ProgramRequest) -> Taken:
        """The program has all of the conversation, and waits for the model."""
        purpose, api = self._harness.purpose(request), APIS[self._harness.api]
        was_told = self._program.phase == "idle"
        if purpose == "other":
            # The reply's calls may still be running. One of them may have sent this request.
            state = self._state(phase="asking", seen=len(self._context)).but(next="model")
            return Taken(state, relayed=Relayed(aside=request))
        assert self._result.request and self._result.request.request
        found = {each.call_id: each for each in api.results(self._result.request.request.conversation)}
        results = [found.get(call) or _error(call, prompts.NO_RESULT) for call in self._open_calls]
        notices = requests.notices_by_call(self._context, self._notices)
        if results and (told := notices.get(results[0].call_id)):
            # The request has the notices in front of the first result. The conversation keeps them apart.
            text = results[0].text.removeprefix(f"{told}\n")
            results[0] = results[0].model_copy(update={"text": text, "notices": self._notices})
            self._notices = ()
        self._note_session(request)
        taken = self._finished(results, phase="asking", seen=len(self._context) + len(results))
        return replace(taken, relayed=self._result.request, kind="sandbox" if was_told else "tool")

    def _after_resume(self, request: ProgramRequest) -> Taken:
        """A new process has made its first request. The next step answers it with the stored reply."""
        ctx, stored = self._ctx, self._ctx.head.relayed.request
        if ctx.head.relayed.aside or not (stored and requests.asks_the_same(self._harness, stored, request)):
            self._warn(
                f"{self._title} asked for something else after it was resumed, so a reply was not used"
            )
            return self._withheld(prompts.NOT_RESUMED)
        if differences := requests.differences(stored, request):
            self._warn(f"{self._title} was resumed, and its request differs in: {', '.join(differences)}")
        self._note_session(request)
        warnings = (*self._result.warnings, *self._warnings)
        state = transitions.with_warnings(
            ctx.state.but(harness=self._program, notices=self._notices), warnings
        )
        return Taken(state, relayed=self._result.request, kind="sandbox", summary=f"resumed {self._title}")

    def _after_exit(self, outcome: RelayOutcome) -> Taken:
        ctx, result, reply = self._ctx, self._result, self._ctx.head.relayed.reply or {}
        said = preview(mask(result.text, ctx.app.secret_values())[-800:], 800)
        if outcome.exit_code is None:
            return self._withheld(prompts.HARNESS_STOPPED if ctx.interrupted.is_set() else result.text)
        ended = f"{self._title} exited with code {outcome.exit_code}"
        if not outcome.handed_over:
            raise OutlastError(HARNESS_FAILED, f"{ended} before it asked the model anything: {said}")
        if reply.get("type") == "error" and not ctx.head.relayed.aside:
            return self._failed("request_refused", preview(reply["error"]["message"], 1000), phase="asking")
        if outcome.exit_code and self._open_calls:
            self._warn(f"{ended} during a call")
            return self._withheld(prompts.harness_died(outcome.exit_code))
        if outcome.exit_code:
            return self._failed(HARNESS_FAILED, f"{ended}: {said}", phase="idle")
        results = [_error(call, prompts.NO_RESULT) for call in self._open_calls]
        taken = self._finished(results, phase="idle", seen=len(self._context) + len(results))
        if taken.state.agent != ctx.state.agent:
            return taken
        answer = next((each for each in reversed(self._context) if isinstance(each, Reply)), Reply())
        state, follow_up = transitions.after_reply(ctx.agent, taken.state, answer, [])
        return Taken(state, (*results, *follow_up), kind="sandbox", summary=f"{self._title} has answered")

    def _after_missing(self, missing: str) -> Taken:
        if missing == "program":
            name = self._harness.program or self._harness.name
            fix = "Install it where the worker runs, in the sandbox's image, or with `prepare`."
            raise OutlastError(
                "missing_program", f"The sandbox has no {self._title}: {name} was not found. {fix}"
            )
        self._warn(f"{self._title}'s session is gone, so a new one was told the conversation")
        self._program = self._program.but(session=None, seen=0)
        return self._withheld(prompts.NOT_RESUMED)

    def _withheld(self, text: str) -> Taken:
        """The program's session is as it was at its last request. It is told the rest when it next starts."""
        self._program = self._program.but(starts=self._program.starts + 1)
        if self._program.starts > MAX_STARTS:
            problem = preview(" ".join([*self._notices, text]), 800)
            return self._failed(HARNESS_FAILED, f"{self._title} cannot be started: {problem}", phase="idle")
        results: list[Message] = [_error(call, text, self._notices) for call in self._open_calls[:1]]
        results += [_error(call, text) for call in self._open_calls[1:]]
        if not results and self._notices and self._result.is_error:
            results.append(UserMessage(text="\n".join(self._notices)))
        self._notices = () if results else self._notices
        return replace(self._finished(results, phase="idle"), kind="tool" if results else "sandbox")

    def _failed(self, kind: str, message: str, phase: str) -> Taken:
        state = self._state(phase=phase, starts=0)
        return Taken(state.but(next="failed", failure=Failure(kind=kind, message=message)))

    def _finished(self, results: Sequence[Message], **changes: object) -> Taken:
        """Each of the reply's calls has its result, so a handoff can take effect."""
        state, handed_off = transitions.after_calls(self._ctx.app, self._state(**changes))
        return Taken(state, (*results, *handed_off))

    def _state(self, **changes: object) -> TaskState:
        state = self._ctx.state.but(
            pending=(), notices=self._notices, harness=self._program.but(approved={}, **changes)
        )
        return transitions.with_warnings(state, (*self._result.warnings, *self._warnings))

    def _note_session(self, request: ProgramRequest) -> None:
        program, version = self._program, self._harness.version(request)
        if program.version and version != program.version:
            self._warn(f"the task began with {self._title} {program.version}, and goes on with {version}")
        self._program = program.but(session=requests.session_of(self._harness, request), version=version)

    def _warn(self, text: str) -> None:
        self._warnings.append(warning_line(f"Step {self._ctx.step}: {text}"))


def _error(call: str, text: str, notices: Sequence[str] = ()) -> ToolResult:
    return ToolResult(call_id=call, text=text, is_error=True, notices=tuple(notices))

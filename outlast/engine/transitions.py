"""What follows a reply, a result or a person's message. Pure functions from one state to the next."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError

from outlast.agents import prompts
from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.core.contracts import Failure, explain
from outlast.core.conversation import Message, Reply, ToolCall, ToolResult, UserMessage
from outlast.core.text import digest, preview
from outlast.engine import ceilings
from outlast.harnesses import Harness
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.state import Check, HarnessState, Pending, TaskState

MAX_WARNINGS = 3
WARN_AT_FAILURES = 3
MAX_FAILING_CALLS = 8


class Transition(NamedTuple):
    state: TaskState
    messages: tuple[Message, ...] = ()


def after_reply(agent: Agent, state: TaskState, reply: Reply, calls: Sequence[Pending]) -> Transition:
    state = state.but(
        answer=None, pending=tuple(calls), tools=(*dict.fromkeys(state.tools + agent.tool_names),)
    )
    if calls:
        return _answer_automatically(agent, state)
    if reply.unfinished == "paused":
        return Transition(state.but(next="model"))
    if note := _why_no_answer(reply):
        return _answer_automatically(agent, state, note)

    text = reply.text
    if agent.code:
        # The stop word counts only at the end: "I will say TERMINATE when I am done" ends nothing.
        stop = re.search(rf"[*`]*(?<!\w){re.escape(agent.code.stop_word)}\W*$", text[-1000:])
        if not stop:
            return _answer_automatically(agent, state, prompts.no_code(agent.code.stop_word))
        text = text[: -len(stop[0])].strip()

    answer: object = text
    if agent.output:
        try:
            unfenced = text.strip().removeprefix("```json").strip("`")
            answer = agent.output.model_validate_json(unfenced).model_dump(mode="json", by_alias=True)
        except ValidationError as error:
            return _answer_automatically(agent, state, prompts.bad_output(explain(error)))

    checks = tuple(_pending_check(index, check) for index, check in enumerate(state.checks))
    return Transition(_go_on(agent, state.but(answer=(answer,), pending=checks)))


def after_result(
    app: App, state: TaskState, reply: Reply, result: CallResult, *, interrupted: bool = False
) -> Transition:
    """Take the result of the first pending call.

    A call that a person `interrupted` does not count as failed.
    """
    agent, call = app.agent(state.agent), state.pending[0]
    result = result.but(notices=unread_notices(state, result))
    state = with_warnings(state.but(pending=state.pending[1:], notices=()), result.warnings)
    if result.usage:
        state = state.but(usage=state.usage + result.usage)
    if result.answer:
        state = state.but(answers=(*state.answers, result.answer))
    if result.event:
        state = state.but(events_read=state.events_read | dict([result.event]))
    if result.granted_hosts:
        state = state.but(granted_hosts=(*dict.fromkeys(state.granted_hosts + result.granted_hosts),))
    if result.transfer:
        state, result = _accept_transfer(agent, state, result)
    if call.source == "call" and not interrupted:
        state, result = _count_failure(state, reply.calls[call.index], result)
    messages = [_result_message(state, reply, call, result, interrupted)]

    if result.is_error and call.source != "call":
        state = state.but(pending=(), answer=None)
    if result.is_error and call.source == "verify" and not interrupted:
        check, failed = state.checks[call.index], state.failed_checks + 1
        state = state.but(failed_checks=failed)
        if failed >= check.rounds:
            message = (
                f"`{preview(check.command)}` still fails after {failed} rounds; `outlast log` has its output"
            )
            return Transition(_fail(state, "verify_failed", message), tuple(messages))

    state, handed_off = after_calls(app, state)
    return Transition(state, (*messages, *handed_off))


def after_calls(app: App, state: TaskState) -> Transition:
    """Go on to the next pending call. Once there is none, a handoff takes effect."""
    agent, messages = app.agent(state.agent), []
    if state.transfer and not state.pending:
        messages.append(
            UserMessage(text=prompts.handed_off(agent.name, state.transfer.agent, state.transfer.note))
        )
        agent = app.agent(state.transfer.agent)
        state = take_over(agent, state).but(handoffs=state.handoffs + 1, usage_at_handoff=state.usage)
    return Transition(_go_on(agent, state), tuple(messages))


def after_messages(state: TaskState, messages: Sequence[UserMessage]) -> Transition:
    """Add people's messages. If there are any, the caller has already closed all pending calls."""
    if messages:
        if state.answer:  # A follow-up gets the whole turn limit again.
            state = state.but(turns_before=state.usage.turns)
        return Transition(state.but(next="model", answer=None, auto_replies=0), tuple(messages))
    if state.next == "input":
        return Transition(state.but(next="tool" if state.pending else "done" if state.answer else "model"))
    return Transition(state)


def take_over(agent: Agent, state: TaskState) -> TaskState:
    """Put `agent` to work. The checks, protected paths and reviews of earlier agents still apply."""
    # The task's own `verify` command moves to the new agent's sandbox, where that agent's programs are. It
    # stays in the sandbox that it already has if the move would give it secrets.
    checks = tuple(
        check.but(agent=agent.name)
        if agent.uses_sandbox and check.is_the_tasks and not (check.agent and agent.secrets)
        else check
        for check in state.checks
    )
    protected = tuple(dict.fromkeys(filter(None, (*state.protected, tuple(agent.protect)))))
    state = ceilings.with_ceiling_of(agent, state)
    if agent.review and agent.name not in (state.reviewers or ()):
        state = state.but(reviewers=(*(state.reviewers or ()), agent.name))
    if agent.review and (globs := tuple(agent.review_globs) or ("**",)) not in (state.reviewed or ()):
        state = state.but(reviewed=(*(state.reviewed or ()), globs))
    state = state if agent.name == state.agent else state.but(harness=None)
    state = state.but(agent=agent.name, tools=agent.tool_names, transfer=None, answer=None, auto_replies=0)
    return with_check(agent, state.but(checks=checks, protected=protected), agent.verify)


def harness_state(harness: Harness, state: TaskState) -> HarnessState:
    """The state of the agent's harness. If the app now gives the agent another harness, it starts afresh."""
    is_known = state.harness is not None and state.harness.name == harness.name
    return state.harness if state.harness and is_known else HarnessState(name=harness.name)


def with_prompt_for_harness(agent: Agent | None, state: TaskState, messages: int, step: int) -> TaskState:
    """Plan a turn of the harness before the model call, unless it already has all the messages.

    `messages` is how many the model's context has.
    """
    if not (agent and agent.harness and state.next == "model"):
        return state
    program = harness_state(agent.harness, state)
    if program.phase == "asking" and program.seen == messages:
        return state
    pending = to_harness(step, f"start {agent.harness.title}")
    return state.but(next="tool", pending=(pending,), harness=program.but(phase="idle"))


def unread_notices(state: TaskState, result: CallResult) -> tuple[str, ...]:
    """What the model has yet to be told, without repeats: several waits may each report a new sandbox."""
    return tuple(dict.fromkeys((*state.notices, *result.notices)))


def to_harness(step: int, summary: str) -> Pending:
    return Pending(source="harness", index=step, summary=summary, in_sandbox=True)


def open_calls(context: Sequence[Message]) -> list[str]:
    """The ids of the last reply's calls that have no result yet."""
    answered = set()
    for message in reversed(context):
        if message.role == "assistant":
            return [call.id for call in message.calls if call.id not in answered]
        if message.role == "tool":
            answered.add(message.call_id)
    return []


def with_warnings(state: TaskState, warnings: Sequence[str]) -> TaskState:
    return state.but(warnings=(*state.warnings, *warnings)[-MAX_WARNINGS:]) if warnings else state


def with_check(agent: Agent, state: TaskState, command: str | None) -> TaskState:
    if not command or any(check.command == command for check in state.checks):
        return state
    check = Check(
        command=command,
        timeout_s=agent.verify_timeout_s,
        rounds=agent.verify_rounds,
        agent=agent.name if agent.uses_sandbox else None,
        is_the_tasks=command != agent.verify,
    )
    if state.answer:  # A fork from the final answer has not passed this check yet.
        state = state.but(next="tool", pending=(*state.pending, _pending_check(len(state.checks), check)))
    return state.but(checks=(*state.checks, check))


def _pending_check(index: int, check: Check) -> Pending:
    return Pending(source="verify", index=index, summary=preview(f"verify: {check.command}"), in_sandbox=True)


def _go_on(agent: Agent, state: TaskState) -> TaskState:
    if state.pending:
        return state.but(next="tool")
    if state.answer:
        return state.but(next="done" if agent.human_input == "never" else "input")
    return state.but(next="model")


def _answer_automatically(agent: Agent, state: TaskState, text: str | None = None) -> Transition:
    """Run the reply's calls, or send `text`, unless a person is to be asked first."""
    messages = (UserMessage(text=text),) if text else ()
    capped = agent.code is not None and state.auto_replies >= agent.code.max_auto_replies
    if agent.human_input == "always" or (capped and agent.human_input != "never"):
        return Transition(state.but(next="input", auto_replies=0), messages)
    if capped:
        message = (
            f"{state.auto_replies} automatic replies went by without the stop word; `outlast resume` goes on"
        )
        return Transition(_fail(state, "auto_reply_limit", message), messages)
    return Transition(_go_on(agent, state.but(auto_replies=state.auto_replies + 1)), messages)


def _why_no_answer(reply: Reply) -> str | None:
    if reply.rejection:
        return prompts.call_rejected(reply.rejection)
    if reply.cut_off:
        return prompts.CUT_OFF_REPLY
    if reply.unfinished:
        return prompts.ONLY_COMMENTARY
    return None if reply.text.strip() else prompts.EMPTY_REPLY


def _count_failure(state: TaskState, call: ToolCall, result: CallResult) -> tuple[TaskState, CallResult]:
    """Warn a model that repeats a failing call. Any call that works resets the counts."""
    if not result.is_error:
        return state.but(failing_calls={}), result
    key, counts = digest(f"{call.name} {call.arguments}")[:12], dict(state.failing_calls)
    counts[key] = counts.pop(key, 0) + 1
    if counts[key] >= WARN_AT_FAILURES:
        result = result.but(notices=(*result.notices, prompts.repeated_failure(counts[key])))
    return state.but(failing_calls=dict(list(counts.items())[-MAX_FAILING_CALLS:])), result


def _accept_transfer(agent: Agent, state: TaskState, result: CallResult) -> tuple[TaskState, CallResult]:
    assert result.transfer
    if result.transfer.agent not in agent.handoff_names:
        problem = f"{agent.name} can only hand off to: {', '.join(agent.handoff_names) or 'nobody'}."
    elif state.transfer:
        problem = f"The task is already being handed to {state.transfer.agent}."
    else:
        return state.but(transfer=result.transfer), result
    return state, result.but(text=problem, is_error=True)


def as_message(call_id: str, result: CallResult) -> ToolResult:
    decision, said = result.decision, result.text if result.answer and not result.is_error else None
    if decision and not decision.approved and not decision.expired:
        said = prompts.rejected(decision)
    elif decision and decision.arguments is not None:
        said = "\n".join(filter(None, [prompts.edited(decision), said]))
    return ToolResult(
        call_id=call_id,
        text=result.text,
        is_error=result.is_error,
        images=result.images,
        notices=result.notices,
        from_person=said,
    )


def _result_message(
    state: TaskState, reply: Reply, call: Pending, result: CallResult, interrupted: bool
) -> Message:
    message = as_message(reply.calls[call.index].id if call.source == "call" else "", result)
    if call.source == "code":
        return UserMessage(
            text=prompts.code_output(message.full_text, not result.is_error), from_person=message.from_person
        )
    if call.source == "verify":
        command = state.checks[call.index].command
        if interrupted and result.is_error:
            return UserMessage(text=prompts.check_interrupted(command, message.full_text))
        return UserMessage(text=prompts.check_output(command, message.full_text, not result.is_error))
    return message


def _fail(state: TaskState, kind: str, message: str) -> TaskState:
    return state.but(next="failed", failure=Failure(kind=kind, message=message))

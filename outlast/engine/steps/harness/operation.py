"""A harness's tool step, up to its result: screen the reply's calls, and let the program go on."""

import json
import posixpath
from collections.abc import Sequence

from outlast.agents import prompts
from outlast.agents.project import briefing
from outlast.agents.registry import Allowed, Refused
from outlast.core.conversation import Message, RelayOutcome, ToolResult, UserMessage
from outlast.core.error_kinds import UNKNOWN_TOOL
from outlast.core.errors import OutlastError
from outlast.core.text import well_formed
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.sandboxes.commands import SandboxTooOld
from outlast.engine.sandboxes.profile import program_paths
from outlast.engine.steps import approvals, calls, hooks
from outlast.engine.steps.harness import requests
from outlast.harnesses import HOME_PATH, RESUME, Harness, Launch
from outlast.harnesses.apis import APIS
from outlast.models.wire import Json
from outlast.sandboxes.operations import Program, Relay, ReplyToRelay
from outlast.storage.checkpoints.checkpoint import CallResult, Checkpoint
from outlast.storage.checkpoints.state import HarnessState

MAX_RESUMES = 8
"""How often a program is resumed for one reply.

A command that kills its sandbox each time is then given up.
"""
MAX_SILENCE_S = 4 * 3600
"""How long a program may go without a model request. It has shorter timeouts for its own commands."""


def harness_of(ctx: StepContext) -> Harness:
    if not ctx.agent.harness:  # The step is passed on to a worker whose app has one.
        raise OutlastError(UNKNOWN_TOOL, f"Agent {ctx.agent.name!r} has no harness")
    return ctx.agent.harness


async def go_on(ctx: StepContext, key: str) -> CallResult | SandboxTooOld | Checkpoint:
    """Hand the stored reply over, or tell the program what it has not seen."""
    harness = harness_of(ctx)
    program, reply = transitions.harness_state(harness, ctx.state), None
    if program.phase == "answered":
        if stopped := await _screen(ctx, program):
            return stopped
        if program.starts >= MAX_RESUMES:
            return CallResult(text=prompts.SANDBOX_KEEPS_DYING, is_error=True)
        reply = _reply(ctx, harness, program)
    relay = Relay(program=await _program(ctx, harness, program), reply=reply, timeout_s=MAX_SILENCE_S)
    result = await ctx.sandbox.run(key, relay)
    if not (isinstance(result, CallResult) and result.relayed and result.relayed.request is not None):
        return result
    # A result may be stored, as for a review. So it holds the request without secrets, and only what is new.
    notices = requests.notices_by_call(ctx.head.context, transitions.unread_notices(ctx.state, result))
    request = requests.read(harness, result.relayed, ctx.app.secret_values(), notices)
    change = requests.as_change(request, ctx.head.relayed.request if program.session else None)
    return result.but(relayed=RelayOutcome(handed_over=result.relayed.handed_over), request=change)


async def _screen(ctx: StepContext, program: HarnessState) -> CallResult | Checkpoint | None:
    """Screen the reply's built-in calls once more. The sandbox gets none of them until all have passed."""
    if program.seen == len(ctx.head.context):
        return None  # The reply is no part of the conversation, and has no calls.
    # Like any approval, one whose call had not started is asked for again after a resume.
    approved = program.approved if program.approved_at > ctx.state.resumed_at else {}
    allowed, gated = [], []
    for index, call in enumerate(ctx.head.reply.calls):
        if not call.built_in:
            continue
        if (decision := approved.get(index)) and decision.arguments is not None:
            call = approvals.edit(call, decision.arguments)
        tool_ctx = ctx.tool_context(f"{ctx.state.reply_step}.{index}")
        screened = await calls.screen(ctx, call, tool_ctx)
        if isinstance(screened, Refused):
            return _refusal(screened)
        if not decision:
            allowed.append((screened, tool_ctx))
            gated += [index] if screened.gated else []
    if gated:
        planned = await calls.plan(ctx, ctx.head.reply)
        pending = (*(planned[index].but(gated=True) for index in gated), *ctx.state.pending)
        state = ctx.state.but(pending=pending, harness=program.but(approved=approved))
        return ctx.checkpoint("sandbox", "a call needs approval", state)
    for screened, tool_ctx in allowed if program.starts == 0 else ():
        if not isinstance(hooked := await hooks.before(ctx, screened, tool_ctx), Allowed):
            return _refusal(hooked)
    return None


def _refusal(refused: Refused) -> CallResult:
    return CallResult(text=well_formed(refused.reason), is_error=True, outcome="refused")


def _reply(ctx: StepContext, harness: Harness, program: HarnessState) -> ReplyToRelay:
    api, relayed, unseen = APIS[harness.api], ctx.head.relayed, ctx.head.context[program.seen :]
    request, body, results = relayed.aside or relayed.request, relayed.reply, []
    assert request and body
    if unseen:
        reply_calls = ctx.head.reply.calls
        edits = {reply_calls[index].id: each.arguments for index, each in program.approved.items()}
        body = api.edited(body, {call: edit for call, edit in edits.items() if edit is not None})
        own = {message.call_id: message for message in unseen if message.role == "tool"}
        too_late = ToolResult(call_id="", text=prompts.CALL_IT_FIRST, is_error=True)
        results = [
            {"id": call.id, "name": call.name, "result": _for_mcp(own.get(call.id, too_late))}
            for call in reply_calls
            if not call.built_in
        ]
    is_error = body.get("type") == "error"
    is_streamed = bool(request.fields.get("stream")) and not is_error
    return ReplyToRelay(
        status=400 if is_error else 200,
        content_type="text/event-stream" if is_streamed else "application/json",
        body=api.stream(body) if is_streamed else json.dumps(body),
        results=results,
        may_be_abandoned=relayed.aside is not None,
    )


def _for_mcp(result: ToolResult) -> Json:
    images = [{"type": "image", "data": each.base64, "mimeType": each.media_type} for each in result.images]
    return {"content": [{"type": "text", "text": result.full_text}, *images], "isError": result.is_error}


async def _program(ctx: StepContext, harness: Harness, program: HarnessState) -> Program:
    agent, tool_ctx = ctx.agent, ctx.tool_context()
    is_resumed = program.phase == "answered"
    prompt, files = (RESUME, {}) if is_resumed else _unseen(harness, ctx.head.context, program)
    own = await ctx.registry.instructions(tool_ctx)
    command = harness.command(
        Launch(
            prompt=prompt,
            session=program.session,
            instructions=prompts.instructions(own, agent, None, ctx.state.protected),
            model=agent.model_config.name,
            context_window=agent.model_config.context_window,
            web_search=agent.web_search,
            denied=briefing.denied(ctx.head.context, harness),
        )
    )
    return Program(
        paths=program_paths(agent),
        arguments=command.arguments,
        variables=command.variables,
        input=command.input,
        files=files,
        model_path=APIS[harness.api].path,
        tools=[
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in await ctx.registry.offered(tool_ctx)
        ],
        session=harness.session_directory,
        session_mark=harness.session_mark,
        resumes=program.session is not None,
    )


def _unseen(
    harness: Harness, context: Sequence[Message], program: HarnessState
) -> tuple[str, dict[str, str]]:
    """The messages that the program has not seen, as a prompt. Their images and PDFs become files."""
    messages: list[Message] = []
    files: dict[str, str] = {}
    for index, message in enumerate(context[program.seen :], program.seen):
        if message.role == "user" and message.source == "project" and message.by in harness.instruction_files:
            continue
        messages.append(message)
        for number, file in enumerate(message.media if message.role == "user" else ()):
            path = f"attachments/{index}-{number}-{posixpath.basename(file.name)[-50:]}"
            files[f"{HOME_PATH}/{path}"] = file.base64
            messages.append(UserMessage(text=prompts.attached(f"{HOME_PATH}/{path}")))
    # With nothing new to tell, the program repeats its last request, unless that has had its reply.
    without_news = prompts.ONLY_COMMENTARY if context[-1].role == "assistant" else RESUME
    return prompts.retold(messages) or without_news, files

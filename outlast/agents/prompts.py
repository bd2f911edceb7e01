"""All that Outlast itself says to a model."""

import json
from collections.abc import Sequence

from outlast.agents.agent import Agent
from outlast.core.contracts import Decided
from outlast.core.conversation import Message
from outlast.core.text import clip, preview, well_formed

EMPTY_REPLY = "Your reply was empty. Call a tool, or give your final answer."
CUT_OFF_REPLY = (
    "Your reply was cut off at the output limit. Go on in smaller steps, or answer again more briefly."
)
NEW_SANDBOX = "This is a new sandbox, so all earlier processes are gone."
OUTCOME_UNKNOWN = (
    "Interrupted, outcome unknown: this call may or may not have had its effect outside the workspace. "
    "It was not run again, and the workspace is as it was before it. Check before you repeat it."
)
ONLY_COMMENTARY = "Go on: call a tool, or give your final answer."
NOT_RUN = "Not run: a person stepped in before this call."
CUT_OFF_WHILE_WRITING = (
    "Outcome unknown: the command may have changed something outside the workspace before it was stopped. "
    "Check before you repeat it."
)
STEPPED_IN = "A person stepped in."
MERGE_ONLY = "Merge the workspaces."
ANSWER_FOLLOWS = "The answer is in the next message."
NO_ANSWER = "The person gave no answer. Use your own judgement."
MESSAGE_REFUSED = "A person sent a message, which a guardrail refused, so you cannot read it."
NO_EVENT = "Timed out: the event did not come."
WAIT_INTERRUPTED = "The wait ended early, because a person has sent you a message."
SANDBOX_KEEPS_DYING = (
    "The sandbox died each time that this ran, perhaps from lack of memory. "
    "The workspace is as it was before it."
)
WITHHELD = "Not run, because another call of the same reply was refused."
CALL_IT_FIRST = "Not run: this tool cannot follow a built-in one in the same reply. Call it again."
NO_RESULT = "The call ended with no result."
NOT_RESUMED = "The sandbox was replaced, and this call has no result. Check what it did before you repeat it."
HARNESS_STOPPED = "A person interrupted this call. What it had changed in files until then is kept."
RETOLD_REPLY = "An earlier reply, which your conversation lacks:"
MAX_RETOLD_CHARACTERS = 200_000
"""The limit for the calls and results that a harness is told in a prompt. What people wrote is never cut."""


def instructions(
    own: str, agent: Agent, programs: Sequence[str] | None = None, protected: Sequence[Sequence[str]] = ()
) -> str:
    """The agent's `own` instructions, and then ours. Ours never change, so that the server can cache them."""
    parts = [own]
    if agent.sandbox_tools:
        facts = [
            "You work in a sandbox. Commands and relative paths start at /workspace.",
            "Files there and in your home are kept.",
            _reach(agent),
        ]
        parts.append(" ".join([*facts, installed(programs)] if programs else facts))
    if commands := ", ".join(f"`{command}`" for command in agent.sandbox_config.prepare):
        parts.append(f"These are run for you before your first command, so do not repeat them: {commands}")
    if protected:
        globs = ", ".join(glob for globs in protected for glob in globs)
        parts.append(
            f"These paths are protected. A call that changes, adds or removes one is undone: {globs}"
        )
    if names := ", ".join(agent.plain_secrets):
        parts.append(f"Commands have these secret variables, which output never shows: {names}.")
    parts += [
        f"${secret.name} holds a placeholder. It works as the real secret in a request's header to "
        f"{', '.join(secret.hosts)}, and nowhere else."
        for secret in agent.host_secrets
    ]
    if agent.code:
        parts.append(
            "To run code, put it in a fenced block marked `python` or `sh`. You are then sent its output. "
            f"When the task is done, reply without code and end with the word {agent.code.stop_word}."
        )
    if agent.output:
        schema = json.dumps(agent.output.model_json_schema())
        parts.append(f"Your final answer must be only JSON that fits this schema: {schema}")
    return "\n\n".join(filter(None, parts))


def _reach(agent: Agent) -> str:
    hosts = map(str, agent.sandbox_config.hosts)
    names = ", ".join("every public host" if host == "*" else host for host in hosts)
    reach = f"Commands can reach {names}, and nothing else." if names else "The sandbox has no network."
    how_to_ask = " Ask for all the hosts that you need in one request." if agent.may_request_network else ""
    return reach + how_to_ask


def installed(programs: Sequence[str]) -> str:
    return f"Installed: {', '.join(programs)}, and the usual shell commands."


def step_undone(paths: Sequence[str]) -> str:
    return (
        "This call was undone, with all its changes to files, because protected paths changed while it ran: "
        f"{_listed(paths, ', ', most=20)}. Leave them as they are. If one is wrong, say so in your answer."
    )


def jobs_undone(paths: Sequence[str]) -> str:
    return (
        "Your background jobs were stopped, and their latest changes undone, because they changed protected "
        f"paths: {_listed(paths, ', ', most=20)}."
    )


def change_rejected(paths: Sequence[str], decision: Decided | None, *, by_jobs: bool) -> str:
    if decision and not decision.expired:
        who = f" ({decision.by})" if decision.by else ""
        why = f"a person{who} reviewed the change and rejected it"
    else:
        why = "nobody approved the change"
    what = "Your background jobs were stopped and their changes" if by_jobs else "This call's changes were"
    reason = f" Reason: {decision.reason}" if decision and decision.reason else ""
    return f"{what} undone, because {why}: {_listed(paths, ', ', most=20)}.{reason}"


def no_code(stop_word: str) -> str:
    return (
        f"There was no code to run. Send a `python` or `sh` block, or end with {stop_word} if you are done."
    )


def call_rejected(reason: str) -> str:
    return f"The model server rejected your tool call, so nothing ran. Correct it. The reason: {reason}"


def repeated_failure(times: int) -> str:
    return (
        f"You have repeated this same call, and it has failed {times} times. "
        "Try a different approach, or say what blocks you."
    )


def bad_output(problem: str) -> str:
    return f"Your final answer does not fit the schema: {problem}. Answer again, with only the JSON."


def handed_off(sender: str, receiver: str, note: str) -> str:
    return f"{sender} has handed this task to you, {receiver}, with its workspace." + (
        f" Note: {note}" if note else ""
    )


def code_output(text: str, ok: bool) -> str:
    return f"Your code {'ran' if ok else 'failed'}:\n{text}"


def check_output(command: str, text: str, ok: bool) -> str:
    if ok:
        return f"`{command}` passed."
    return f"The task is not done until `{command}` passes. It failed:\n{text}"


def check_interrupted(command: str, text: str) -> str:
    return f"A person interrupted `{command}`. It runs again after your next answer. Its output:\n{text}"


def rejected(decision: Decided) -> str:
    if decision.expired:
        return "Not run: the approval expired before a person decided."
    who = f" ({decision.by})" if decision.by else ""
    return f"Not run: a person{who} refused this call." + (
        f" Reason: {decision.reason}" if decision.reason else ""
    )


def edited(decision: Decided) -> str:
    why = f" Reason: {decision.reason}" if decision.reason else ""
    arguments = json.dumps(decision.arguments, ensure_ascii=False)
    return f"The person who approved this call edited its arguments to {arguments}.{why}"


def new_sandbox(keeps_home: bool, keeps_temporary_files: bool) -> str:
    kept = ["/workspace", *["your home (less ~/.cache)"] * keeps_home, *["/tmp"] * keeps_temporary_files]
    return f"{NEW_SANDBOX} Of the files that you made, only these are kept: {', '.join(kept)}."


def prepared_in_part(left_out: str) -> str:
    return f"The commands that were run for you also changed these paths, and that was not kept: {left_out}"


def already_prepared(directories: Sequence[str]) -> str:
    listed = ", ".join(map(preview, sorted(directories, key=len)[:5]))
    return (
        "The commands that were run for you added nothing to directories that this task had already: "
        f"{listed}. If a dependency is missing, install it."
    )


def not_prepared(failure: str) -> str:
    return f"The dependencies could not be installed for you, and nothing of that was kept. {failure}"


def workspace_refused(problem: str) -> str:
    return f"{problem} All of this call's changes to the workspace were undone."


def skipped_paths(paths: tuple[str, ...]) -> str:
    return f"These will not be in a new sandbox: {', '.join(paths)}"


def slept(seconds: float) -> str:
    return f"Slept for {seconds:g} s."


def kept_killing_workers(starts: int) -> str:
    return (
        f"Given up, outcome unknown: this call was started {starts} times, and its worker died each time. "
        "Do not repeat it unchanged."
    )


def outage_lasted(cause: str, tries: int) -> str:
    return f"Failed {tries} times: {cause}"


def too_deep(depth: int) -> str:
    return f"Sub-agents go only {depth} levels deep. Do this part yourself."


def child_failed(task: str, cause: str) -> str:
    return f"The sub-agent did not complete, so nothing was merged. Task {task} has its files. {cause}"


def child_merged(answer: str, changed: Sequence[str], conflicts: Sequence[str], notes: Sequence[str]) -> str:
    files = f"It changed: {_listed(changed, ', ')}" if changed else "It changed no files."
    told = [*map(well_formed, notes), *([merge_conflicts(conflicts)] if conflicts else [])]
    return "\n\n".join([answer, files, *told])


def files_synced(changed: Sequence[str], conflicts: Sequence[str], notes: Sequence[str]) -> str:
    files = (
        f"These files were changed outside your workspace, and the changes are now merged into it: "
        f"{_listed(changed, ', ')}\nRead them again before you edit them, and keep those changes."
    )
    return "\n\n".join(
        [files, *map(well_formed, notes), *([merge_conflicts(conflicts)] if conflicts else [])]
    )


def set_aside(path: str, suffix: str) -> str:
    return f"[{well_formed(path)} could sway this check, so {suffix} was added to its name]"


def merge_conflicts(conflicts: Sequence[str]) -> str:
    return "Merge conflicts, which you must resolve:\n" + _listed(conflicts, "\n")


def _listed(items: Sequence[str], separator: str, most: int = 100) -> str:
    """The first `most` items as well-formed text. They hold file names, which need not be UTF-8."""
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return well_formed(separator.join([*items[:most], *more]))


def harness_died(exit_code: int) -> str:
    return (
        f"The program that runs your tools ended during this call, with code {exit_code}. The files are kept."
    )


def attached(path: str) -> str:
    return f"Look at the file that came with this message: {path}"


def retold(messages: Sequence[Message]) -> str:
    """Messages as one prompt, for a harness whose session lacks them."""
    pieces = sum(len(m.calls) if m.role == "assistant" else m.role == "tool" for m in messages)
    room, parts = max(MAX_RETOLD_CHARACTERS // max(pieces, 1), 200), []
    for message in messages:
        if message.role == "assistant":
            calls = (f"Call {call.id}: {call.name} {clip(call.arguments, room)}" for call in message.calls)
            parts.append("\n".join(filter(None, [RETOLD_REPLY, message.text, *calls])))
        elif message.role == "tool":
            parts.append(f"The result of call {message.call_id}:\n{clip(message.full_text, room)}")
        else:
            parts.append(message.text)
    return "\n\n".join(parts).strip()

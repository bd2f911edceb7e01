"""All that a task left behind, and how it differs from an undisturbed run of the same script."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from outlast.agents.prompts import NEW_SANDBOX, OUTCOME_UNKNOWN
from outlast.agents.tools.network import DELAYED

AT_MOST_ONCE = ("charge", "deploy", "shell", "Bash", "exec")
"""A command has a label only if it posts one."""
NOT_THE_SCRIPTS = ("sandbox", "resume", "usage")
"""The kinds of step that depend on how long a wait was, and on how often the task was stopped."""
BACKGROUND = "background"
"""The folder of the workspace whose content depends on timing."""
ITS_OUTLINE = re.compile(rf"^  {BACKGROUND}/\n(    .*\n)*", re.MULTILINE)
TEMPORARY_LINES = re.compile(r"^/tmp has (\d+) lines\n", re.MULTILINE)
"""What a command prints after it has added a line to a temporary file. A crash may lose that file."""

WALL_TIME = re.compile(r"^Wall time:? [\d.]+ seconds$", re.MULTILINE)
"""What Codex adds to each result."""

REWORDED = "true in other words; "
"""Makes a command another one that does the same."""


@dataclass
class Outcome:
    ending: tuple
    conversation: list
    workspace: dict
    effects: dict
    """By label, the idempotency key of each time that the effect happened."""
    tools: dict
    """By label, the tool that was called."""
    unknown: dict
    """The labels of calls whose outcome was reported as unknown, by their place in the conversation."""
    steps: list
    """The step of each message in the conversation."""
    warnings: list


async def outcome_of(rig, task):
    client = rig.client
    status = await client.status(task)
    conversation, steps, tools, unknown, calls = [], [], {}, {}, {}
    log = [entry for entry in await client.log(task) if entry.messages or entry.kind not in NOT_THE_SCRIPTS]
    for number, entry in enumerate(log):
        for message in entry.messages:
            text = TEMPORARY_LINES.sub("", ITS_OUTLINE.sub("", WALL_TIME.sub("", message.text)))
            line = {"step": number, "agent": entry.agent, "role": message.role, "text": text}
            if message.role == "assistant":
                calls = {call.id: (call.name, _arguments(call)) for call in message.calls}
                line["calls"] = list(calls.values())
                tools |= {label: name for name, given in calls.values() if (label := _label(given))}
            elif message.role == "tool":
                line["error"] = message.is_error
                line["notices"] = [
                    each for each in message.notices if NEW_SANDBOX not in each and DELAYED not in each
                ]
                if message.text == OUTCOME_UNKNOWN:
                    unknown[len(conversation)] = _label(calls[message.call_id][1])
            conversation.append(line)
            steps.append(entry.step)

    workspace = {}
    for path, entry in (await client.entries(task)).items():
        if not path.startswith(f"{BACKGROUND}/"):
            content = await client.read_file(task, path) if entry.kind == "file" else entry.target
            workspace[path] = (entry.kind, entry.mode, content)
    effects = defaultdict(list)
    for effect in rig.effects(task):
        effects[effect["label"]].append(effect["key"])
    ending = (status.state, status.error, status.result, len(log))
    return Outcome(ending, conversation, workspace, dict(effects), tools, unknown, steps, status.warnings)


def _arguments(call):
    return json.loads(call.arguments.replace(REWORDED, ""))


def _label(arguments):
    posted = re.search(r"label=([\w-]+)", arguments.get("command") or arguments.get("input", ""))
    return posted[1] if posted else arguments.get("label")


def differences(expected, actual):
    """One line for each breach of the promise."""
    if actual.ending != expected.ending:
        yield f"ending: {actual.ending} instead of {expected.ending}"
    for path in sorted(expected.workspace.keys() | actual.workspace.keys()):
        if (got := actual.workspace.get(path)) != (wanted := expected.workspace.get(path)):
            yield f"workspace: {path} is {got!r:.300} instead of {wanted!r:.300}"
    yield from _in_conversation(expected, actual)
    yield from _in_effects(expected, actual)


def _in_conversation(expected, actual):
    if len(actual.conversation) != len(expected.conversation):
        yield f"conversation: {len(actual.conversation)} messages instead of {len(expected.conversation)}"
    for place, (wanted, got) in enumerate(zip(expected.conversation, actual.conversation, strict=False)):
        # Only a call that would have run, and may not run twice, can have an unknown outcome.
        label = actual.unknown.get(place)
        if label in expected.effects and expected.tools[label] in AT_MOST_ONCE:
            wanted = wanted | {"text": OUTCOME_UNKNOWN, "error": True}
        if got != wanted:
            yield f"conversation: {got} instead of {wanted}"
            break
    if actual.unknown:
        step = actual.steps[max(actual.unknown)]
        if not any(f"Step {step}: outcome unknown" in warning for warning in actual.warnings):
            yield f"status: no warning that the outcome of step {step} is unknown"


def _in_effects(expected, actual):
    for label in sorted(expected.effects.keys() | actual.effects.keys()):
        keys = actual.effects.get(label, [])
        if label not in expected.effects:
            yield f"effects: {label} should not have happened"
        elif not keys and label not in actual.unknown.values():
            yield f"effects: {label} is lost"
        elif len(keys if expected.tools[label] in AT_MOST_ONCE else set(keys)) > 1:
            yield f"effects: {label} is doubled"
    shared = Counter(key for keys in actual.effects.values() for key in set(keys))
    if any(count > 1 for count in shared.values()):
        yield "effects: two calls had one idempotency key"

"""What the model does in a chaos run. Every command changes files in a way that shows if it is repeated."""

import json
import random
from dataclasses import replace
from typing import NamedTuple

from outlast.testing import call, say
from tests.chaos.background import SET_UP, WRITE
from tests.recovery.outcome import BACKGROUND, REWORDED
from tests.recovery.rig import shell

STATE = (
    'echo >> /tmp/lines; echo "/tmp has $(wc -l < /tmp/lines) lines"; cat log ~/journal; '
    f"find . -path ./{BACKGROUND} -prune -o -type f -print | sort | xargs cat | sha256sum"
)

_SED = "sed -i 's/{old}/{new}/' {path}"
FLOOD = "Fill the disk."
_FLOOD = [
    # It has an end, so that a broken limit does not fill the machine's disk.
    shell("{ head -c 2G /dev/zero > /tmp/flood; } 2>/dev/null; rm /tmp/flood"),
    shell("echo there is room >> log; cat log"),
    say("Done."),
]


class Place(NamedTuple):
    """Where a turn is in its plan."""

    number: int
    seconds: float
    """How long it may take."""
    agent: str
    shop: str


def script(plans):
    """For the model: the plans by their prompts, and what sub-agents and floods do."""

    def turn(request):
        prompt = request.prompt.partition("\n")[0]  # A harness gets more in the same text.
        planned = (plans.get(prompt) or (_FLOOD if prompt == FLOOD else _helping(prompt)))[request.turn]
        return replace(planned, calls=tuple(map(_reworded, planned.calls)))

    return turn


def _reworded(call):
    """A model that is asked again may answer otherwise, after its first command has started early."""
    if call.name != "shell" or random.random() < 0.5:
        return call
    return replace(call, arguments=json.dumps({"command": REWORDED + json.loads(call.arguments)["command"]}))


def plan(seed, turns, shop):
    """Every kind of turn once, and more at random up to `turns`. `shop` is the URL that commands reach."""
    chance = random.Random(seed)
    kinds = [*KINDS, *chance.choices([_append, *KINDS], k=max(0, turns - len(KINDS)))]
    chance.shuffle(kinds)
    begin = shell(f"echo begun | tee -a log >> ~/journal; mkdir -p tree/empty; {SET_UP}")
    turns, agents = [begin + call("sign")], ["coder", "reviewer"]
    for number, kind in enumerate(_posts_where_online(kinds)):
        if kind is _hand_off:
            agents.reverse()
        turns.append(kind(Place(number, round(chance.uniform(0.05, 0.5), 2), agents[0], shop)))
    return [*turns, shell(STATE), say("Done.")]


def for_a_harness(turns):
    """A harness runs a reply's commands together, and after its other calls. So each gets its own turn."""
    for turn in turns:
        calls = [*map(_as_a_harness_runs_it, turn.calls)]
        if any(each.name == "shell" for each in calls):
            yield from (replace(turn, calls=(each,)) for each in calls)
        else:
            yield turn


def _as_a_harness_runs_it(call):
    """Codex reads stdout and stderr from two pipes, so the order of their text would depend on timing."""
    if call.name not in ("shell", "edit_file"):
        return call
    arguments = json.loads(call.arguments)
    command = arguments["command"] if call.name == "shell" else _SED.format(**arguments)
    return shell(f"exec 2>&1; {command}").calls[0]


def _posts_where_online(kinds):
    """Only the first agent has a network, so the other hands the task back for a post."""
    is_online = True
    for kind in kinds:
        if kind is _post and not is_online:
            is_online = True
            yield _hand_off
        is_online ^= kind is _hand_off
        yield kind


def _append(at):
    return shell(
        f"echo {at.number} begins >> log; sleep {at.seconds}; "
        f"echo {at.number} ends | tee -a log >> ~/journal; {STATE}"
    )


def _reshape(at):
    return shell(
        f"mv tree old && mkdir tree && mv old tree/{at.number} && seq {at.number} 30000 > tree/data && "
        f"sleep {at.seconds} && chmod 750 tree/data && ln -s data tree/link && rm tree/*/data; {STATE}"
    )


def _edit(at):
    return call("edit_file", path="log", old="begun", new=f"begun, {at.number}")


def _note(at):
    return call("note", text=f"note {at.number}")


def _side_by_side(at):
    return (
        call("upsert", label=f"upsert-{at.number}", seconds=at.seconds)
        + call("charge", label=f"charge-{at.number}", seconds=at.seconds)
        + call("note", text=f"beside {at.number}")
    )


def _approved(at):
    return shell(f"echo {at.number} asks >> log; {STATE}") + call("deploy", label=f"approve-{at.number}")


def _rejected(at):
    return say("May ", "I?").paced(at.seconds / 2) + call("deploy", label=f"reject-{at.number}")


def _hand_off(at):
    return call("handoff", agent=at.agent, note=f"Yours from turn {at.number}.")


def _write_in_background(at):
    return shell(WRITE) + _append(at)


def _post(at):
    """The first command only reads, so it may run again. The others change no file, so they may be lost."""
    order, hurried = (
        f"label={kind}-{at.number}&task=$(cat {BACKGROUND}/task)" for kind in ("order", "hurry")
    )
    # This client gives up after a second. It looks for its order before it tries again.
    post = f'curl -s -m 1 -o /dev/null -d "{hurried}" {at.shop}/orders'
    is_there = f'sleep 0.3; curl -s "{at.shop}/orders?{hurried}" | grep -q yes'
    return (
        shell(f"curl -sS {at.shop}/prices >> log; sleep {at.seconds}; {STATE}")
        + shell(f'curl -sS -d "{order}" {at.shop}/orders; sleep {at.seconds}')
        + shell(f"curl -sS {at.shop}/basket; sleep 0.2; until {post} || {{ {is_there}; }}; do :; done")
    )


def _delegate(at):
    first, second = (call("delegate", agent="helper", task=f"{at.number}{part}") for part in "ab")
    return first + second


def _helping(name):
    return [
        shell(f"echo {name} >> part-{name}; sleep 0.1; cat part-{name} log ~/journal"),
        call("charge", label=f"charge-{name}", seconds=0.2),
        say(f"Part {name} is done."),
    ]


KINDS = [
    _append,
    _reshape,
    _edit,
    _note,
    _side_by_side,
    _approved,
    _rejected,
    _hand_off,
    _write_in_background,
    _post,
    _delegate,
]

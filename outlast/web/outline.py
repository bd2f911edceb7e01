"""A task at a glance, from a few of its checkpoints however many it has. Blocking."""

import math
import re
from bisect import bisect_left
from functools import cache

from outlast.core.contracts import Limits, Status
from outlast.core.error_kinds import LIMIT_REACHED
from outlast.core.text import preview
from outlast.engine.steps.child_tasks import MIN_REQUEST_TOKENS
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots
from outlast.web import markdown
from outlast.web.bodies import Handoff, Outline

_CONFLICT_WARNING = re.compile(r"Step (\d+): merge conflict in (.+)")


def outline_of(task_store: TaskStore, snapshots: Snapshots, status: Status) -> Outline:
    request, latest = task_store.request(), task_store.latest()
    origin = request.forked_from if request else None
    handoffs = []
    if latest and latest.task == task_store.task:
        at = cache(task_store.at)
        steps = range(origin.step + 1 if origin else 0, latest.step + 1)
        for count in range(1, latest.state.handoffs + 1):
            found = at(steps[bisect_left(steps, count, key=lambda step: at(step).state.handoffs)])
            handoffs.append(Handoff(step=found.step, giver=found.agent, taker=found.state.agent))
    live = task_store.live() if status.ended else None
    return Outline(
        title=preview(request.prompt, 200) if request else "",
        forked_from=origin,
        handoffs=handoffs,
        notices=list(request.manifest.notices) if request else [],
        limits=latest.state.limits if latest else Limits(),
        higher_limits=_higher_limits(status, latest.state) if latest else Limits(),
        past_warnings=[
            each for each in status.warnings if latest and _is_resolved(each, task_store, snapshots, latest)
        ],
        result=markdown.parse(status.result) if isinstance(status.result, str) else None,
        unfinished_output=live.text if live and live.step > status.step else "",
    )


def _higher_limits(status: Status, state: TaskState) -> Limits:
    """Limits with which a task that a limit ended can go on.

    The new limit is what was used, plus the old limit again for the task and each child that will share it.
    """
    error = status.error
    name = next((name for name, kind in LIMIT_REACHED.items() if error and error.kind == kind), None)
    # The message names no option if the limit was a ceiling, or the agent's own, which a resume grants again.
    if not (name and error and f"--max-{name}" in error.message and (limit := getattr(state.limits, name))):
        return Limits()
    used = max(limit, status.usage.towards(name) - (state.turns_before if name == "turns" else 0))
    shares = state.attempts or len(state.pending) + 1
    least = max(MIN_REQUEST_TOKENS, state.context_tokens) if name == "tokens" and shares > 1 else 0
    return Limits(**{name: math.ceil((used + shares * max(limit, least)) * 1e4) / 1e4})


def _is_resolved(warning: str, task_store: TaskStore, snapshots: Snapshots, latest: Checkpoint) -> bool:
    """Whether the warning is of a merge conflict whose files have all changed and have no markers left."""
    if not (found := _CONFLICT_WARNING.fullmatch(warning)) or int(found[1]) > latest.step:
        return False
    then, now = snapshots.tree(task_store.at(int(found[1])).workspace), snapshots.tree(latest.workspace)
    return not any(
        now.same(then.get(path), now.get(path)) or re.search(rb"(?m)^<{7} ", now.read(path))
        for path in found[2].split(", ")
    )

"""A task at a glance, from a few of its checkpoints however many it has. Blocking."""

from bisect import bisect_left
from functools import cache

from outlast.core.contracts import Limits, Status
from outlast.core.text import preview
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.web import markdown
from outlast.web.bodies import Handoff, Outline


def outline_of(task_store: TaskStore, status: Status) -> Outline:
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
        result=markdown.parse(status.result) if isinstance(status.result, str) else None,
        unfinished_output=live.text if live and live.step > status.step else "",
    )

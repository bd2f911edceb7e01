"""Workflows as a user would write them."""

import asyncio
from datetime import date
from typing import Any

from pydantic import BaseModel
from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from outlast import TaskFailed, run_task


class Report(BaseModel, strict=True):
    day: date
    text: str


@workflow.defn
class Typed:
    @workflow.run
    async def run(self, prompt: str, queue: str) -> list[Any]:
        done = await run_task(prompt, output=Report, task_queue=queue)
        return [done.output.day.year, len(done.output.text)]


@workflow.defn
class Plain:
    @workflow.run
    async def run(self, prompt: str, options: dict[str, Any]) -> Any:
        try:
            attributes = workflow.info().typed_search_attributes
            return (await run_task(prompt, search_attributes=attributes, **options)).output
        except TaskFailed as failed:
            return failed.status.model_dump(mode="json")


@workflow.defn
class Impatient:
    """Gives up on its task when it is signalled, as `asyncio.wait_for` does after a time."""

    def __init__(self) -> None:
        self._is_late = False

    @workflow.run
    async def run(self, prompt: str, options: dict[str, Any]) -> bool:
        running = asyncio.create_task(run_task(prompt, **options))
        await workflow.wait_condition(lambda: self._is_late)
        running.cancel()
        await workflow.wait([running])
        return running.cancelled()

    @workflow.signal
    def late(self) -> None:
        self._is_late = True


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, count: int, queue: str) -> None:
        await asyncio.gather(*(run_task("background", task_queue=queue) for _ in range(count)))

"""Applies Outlast's interceptors to its own activities alone, on a worker that may have the user's too."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

Wrapper = Callable[[object, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Takes an activity's argument, and the function that runs the activity."""


class OnlyFor(Interceptor):
    def __init__(
        self, activities: Iterable[Callable[..., Any]], outermost_first: Sequence[Interceptor]
    ) -> None:
        self._names = {each.__name__ for each in activities}
        self._interceptors = outermost_first

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        if activity.info().activity_type in self._names:
            for interceptor in reversed(self._interceptors):
                next = interceptor.intercept_activity(next)
        return next

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor] | None:
        classes = (interceptor.workflow_interceptor_class(input) for interceptor in self._interceptors)
        return next(filter(None, classes), None)


@dataclass
class Around(Interceptor):
    wrapper: Wrapper

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Wrapped(next, self.wrapper)


class _Wrapped(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, wrapper: Wrapper) -> None:
        super().__init__(next)
        self._wrapper = wrapper

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        return await self._wrapper(input.args[0], partial(self.next.execute_activity, input))

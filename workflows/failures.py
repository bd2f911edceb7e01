"""Turns the error that ended a run or a child into the state and the failure that people see."""

from temporalio.exceptions import ApplicationError, TerminatedError, is_cancelled_exception

from outlast.core.contracts import Failure, State
from outlast.core.error_kinds import INTERNAL_ERROR


def outcome_of(error: BaseException) -> tuple[State, Failure | None]:
    if is_cancelled_exception(error):
        return "cancelled", None
    if isinstance(error.__cause__, TerminatedError):
        return "cancelled", Failure(kind="terminated", message="Its workflow was terminated in Temporal")
    return "failed", failure_of(error)


def failure_of(error: BaseException) -> Failure:
    cause = error if isinstance(error, ApplicationError) else error.__cause__
    if isinstance(cause, ApplicationError):
        return Failure(kind=cause.type or INTERNAL_ERROR, message=cause.message)
    return Failure(kind=INTERNAL_ERROR, message=str(cause or error))

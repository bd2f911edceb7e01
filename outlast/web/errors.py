"""Every error as `{"kind", "message"}`, with the status code that fits."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outlast.core.errors import Outage, OutlastError
from outlast.core.text import preview, well_formed

_KINDS = {
    401: ["unauthorized"],
    403: ["other_site", "forbidden"],
    404: ["not_found", "not_a_task", "unknown_task", "unknown_step", "unknown_file", "unknown_approval"],
    405: ["method_not_allowed"],
    409: [
        "no_checkpoint",
        "still_running",
        "still_needed",
        "task_ended",
        "task_exists",
        "question_closed",
        "answered_second",
        "lead_waits",
        "id_reused",
        "patch_incomplete",
    ],
    410: ["collected"],
    413: ["too_large", "too_long", "workspace_limit"],
    415: ["bad_content_type"],
    422: ["bad_input", "bad_id", "bad_edit", "bad_file", "bad_manifest", "git_failed", "manifest_clash"],
}
_CODES = {kind: code for code, kinds in _KINDS.items() for kind in kinds}


def failure(kind: str, message: str, code: int | None = None) -> JSONResponse:
    """A kind that is not listed is a fault of the deployment, and not of the request."""
    return JSONResponse({"kind": kind, "message": well_formed(message)}, code or _CODES.get(kind, 500))


async def _answer(request: Request, error: Exception) -> JSONResponse:
    # FastAPI wraps whatever is raised while it reads a body.
    if isinstance(error, HTTPException) and isinstance(error.__cause__, OutlastError):
        error = error.__cause__
    match error:
        case OutlastError():
            return failure(error.kind, error.message)
        case Outage():
            response = failure(error.kind, error.message, 503)
            response.headers["Retry-After"] = str(round(error.retry_after or 1))
            return response
        case RequestValidationError():
            problems = (
                f"{preview('.'.join(map(str, problem['loc'][1:])))}: {problem['msg']}"
                if problem["loc"][1:] and problem["type"] != "json_invalid"
                else "The body must be a JSON object, sent as application/json"
                for problem in error.errors()[:10]
            )
            return failure("bad_input", "; ".join(problems))
        case HTTPException():
            response = failure(_KINDS.get(error.status_code, ["bad_input"])[0], error.detail)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return failure("bad_input", "The request was cut off")
    return failure("internal", "The server met a fault of its own; its log has the cause")


def explain_errors(app: FastAPI) -> None:
    for kind in (OutlastError, Outage, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer)

"""Turns a model server's error into one of ours, and decides whether a retry could succeed."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from outlast.core.error_kinds import MODEL_REFUSED
from outlast.core.errors import Outage, OutlastError
from outlast.core.text import clip, mask, preview, well_formed
from outlast.models.base import BrokenReply, CallRejected, ContextOverflow, RequestRefused
from outlast.models.endpoint import Endpoint
from outlast.models.wire import ServerError

_NO_QUOTA = {
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_usage_limit_exceeded",
    "billing_hard_limit_reached",
    "billing_not_active",
    "billing_error",
}
_DECLINED = {
    "refusal",
    "content_filter",
    "content_policy_violation",
    "invalid_prompt",
    "misalignment_policy_violation",
    "bio_policy",
    "cyber_policy",
}
_TOO_LONG = {
    "context_length_exceeded",
    "exceed_context_size_error",
    "string_above_max_length",
    "array_above_max_length",
    "request_too_large",
}
_NO_CHANGE_HELPS = {"model_not_found", "DeploymentNotFound", "data_residency_mismatch", "script_error"}

_STATUS_OF_CODE = {
    r"rate_limit.*|too_many_requests|RESOURCE_EXHAUSTED": 429,
    r"(server_is_)?overloaded.*|slow_down|UNAVAILABLE": 503,
    r"authentication_error|invalid_api_key": 401,
    r"permission_error|data_residency_mismatch": 403,
    r"(model_)?not_found.*": 404,
    r"(invalid|unsupported|image)_.*|INVALID_ARGUMENT": 400,
}

_SAYS_TOO_LONG = re.compile(
    r"maximum (context|model|prompt) length|max_model_len|(prompt|input) (is )?too long"
    r"|(exceed|longer than|greater than).{0,60}context (length|size|window|limit)"
    r"|context (length|size|window).{0,20}exceeded|input token count.{0,40}exceeds"
    r"|reduce the length of the messages|max_(completion_)?tokens.{0,4} must be at least 1, got -"
    # This one comes as a 429, but waiting does not help: the request exceeds a whole minute's allowance.
    r"|request too large",
    re.IGNORECASE,
)
_SAYS_NO_QUOTA = re.compile(
    r"credit balance is too low|reached your specified .{0,20}usage limits|spend(ing)?[ _](limit|cap)", re.I
)
_SAYS_BAD_KEY = re.compile(r"API key not valid|pass a valid API key|API key expired", re.I)
_SAYS_BAD_CALL = re.compile(r"error parsing tool call|failed to parse (tool call|input at pos)", re.I)
_SAYS_UNSUPPORTED = re.compile(r"not supported|does not support|jinja", re.I)
"""Local servers answer 500 to a request that their model or its template cannot take."""


def shown(text: str, endpoint: Endpoint) -> str:
    """A server's message as one line of limited length, with our credentials masked."""
    return preview(mask(text, endpoint.secrets), 600)


def classify(failure: ServerError, endpoint: Endpoint) -> OutlastError | Outage | CallRejected:
    layers = _layers(failure.body)
    codes = [str(layer[name]) for layer in layers for name in ("code", "type", "status") if layer.get(name)]
    # Anthropic gives a spending limit and a rate limit the same `type`. Only `details` tells them apart.
    finer = (layer.get("details") for layer in layers)
    codes += [str(each["error_code"]) for each in finer if isinstance(each, dict) and each.get("error_code")]
    messages = [layer.get("message") or layer.get("detail") for layer in layers]
    details = ": ".join(str(message) for message in messages if message) or str(failure.body or "no message")
    details, param = details[:10_000], layers[-1].get("param")
    words = shown(details, endpoint)
    said = f"{endpoint.address} answered{f' {failure.status}' if failure.status else ''}: {words}"
    status = failure.status or _implied_status(codes)

    if "tool_use_failed" in codes or _SAYS_BAD_CALL.search(details):
        written = well_formed(clip(str(layers[-1].get("failed_generation") or ""), 2000))
        return CallRejected(f"{words}\nYou wrote: {written}" if written else words)
    if _NO_QUOTA.intersection(codes) or status == 402 or _SAYS_NO_QUOTA.search(" ".join([details, *codes])):
        return OutlastError("no_quota", f"The model account is out of quota; add some and resume. {said}")
    if status == 401 or _SAYS_BAD_KEY.search(details):
        fix = f"check {endpoint.key_variable}" if endpoint.key_variable else "give the model an api_key_env"
        return OutlastError("bad_key", f"The model server wants a valid key; {fix}. {said}")
    is_too_long = status == 413 or _TOO_LONG.intersection(codes) or _SAYS_TOO_LONG.search(details)
    if is_too_long and not str(param).startswith("tools"):
        return ContextOverflow(f"The conversation is too long for the model. {said}")
    if _DECLINED.intersection(codes):
        return OutlastError(MODEL_REFUSED, f"The model declined to answer: {words}")

    if status == 500 and _SAYS_UNSUPPORTED.search(details):
        status = 400
    may_pass = status in (408, 409, 429) or (status >= 500 and status != 501)
    if {"true": True, "false": False}.get(failure.headers.get("x-should-retry", ""), may_pass):
        if failure.status is None and status not in (429, 503, 529):
            return BrokenReply(said)
        kind = "rate_limited" if status == 429 else "model_unavailable"
        return Outage(kind, said, _retry_after(failure.headers))
    if status in (404, 405, 501):
        said = f"Check the model's name, address and api. {said}"
    if status in (400, 404, 405, 422, 501) and not _NO_CHANGE_HELPS.intersection(codes):
        return RequestRefused(said, status, " ".join([details, *codes]), str(param) if param else None)
    return OutlastError("request_refused", said)


def _layers(body: object) -> list[Mapping[str, object]]:
    """An error, and then the cause that a gateway wrapped in it."""
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return [{"message": body}]
    if isinstance(inner := body.get("error"), dict | list) or (inner and not body.get("message")):
        return _layers(inner)
    metadata = body.get("metadata")
    cause = metadata.get("raw") if isinstance(metadata, dict) else None
    return [body, *_layers(cause)] if cause else [body]


def _implied_status(codes: list[str]) -> int:
    """The HTTP status that an error's codes imply, for an error that arrived in a 200 response."""
    for code in codes:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    for pattern, status in _STATUS_OF_CODE.items():
        if any(re.fullmatch(pattern, code) for code in codes):
            return status
    return 500


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        value = headers.get(name, "")
        try:
            seconds = float(value) / per_second
        except ValueError:
            date = parsedate_tz(value)
            seconds = mktime_tz(date) - time.time() if date else math.nan
        if math.isfinite(seconds):
            return max(seconds, 0)
    return None

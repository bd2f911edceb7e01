"""Telling the errors that may pass from those that cannot."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from outlast.core.errors import Outage, OutlastError
from outlast.core.text import mask, preview
from outlast.models.base import ContextOverflow
from outlast.models.endpoint import Endpoint

_NO_QUOTA = {
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_usage_limit_exceeded",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "billing_hard_limit_reached",
    "billing_not_active",
}
_REFUSED = {"refusal", "content_filter", "content_policy_violation", "invalid_prompt"}
_TOO_LONG = {
    "context_length_exceeded",
    "exceed_context_size_error",
    "string_above_max_length",
    "array_above_max_length",
    "request_too_large",
}
_SAYS_TOO_LONG = re.compile(
    r"maximum (context|model|prompt) length|max_model_len|(prompt|input) (is )?too long"
    r"|(exceed|longer than|greater than).{0,60}context (length|size|window|limit)"
    r"|context (length|size|window).{0,20}exceeded|input token count.{0,40}exceeds"
    r"|reduce the length of the messages|max_(completion_)?tokens.{0,4} must be at least 1, got -"
    # A 429 that no wait mends: one request is larger than a minute's allowance.
    r"|request too large",
    re.IGNORECASE,
)


def shown(text: str, endpoint: Endpoint) -> str:
    """A server's words as one bounded line without our key."""
    return preview(mask(text, endpoint.secrets), 600)


def classify(
    error: object, endpoint: Endpoint, status: int | None = None, headers: Mapping[str, str] | None = None
) -> OutlastError | Outage:
    """Name the fault in an error body. One that came inside a stream has no `status`."""
    headers = headers or {}
    details = _details(error)
    words = shown(str(details.get("message") or details.get("detail") or error or "no message"), endpoint)
    codes = {str(details.get("code")), str(details.get("type"))}
    said = f"{endpoint.server} answered{f' {status}' if status else ''}: {words}"
    status = status or _implied_status(codes)

    if codes & _NO_QUOTA or status == 402:
        return OutlastError("no_quota", f"The model account is out of quota; add some and resume. {said}")
    if status == 401:
        mend = f"check {endpoint.key_variable}" if endpoint.key_variable else "give the model an api_key_env"
        return OutlastError("bad_key", f"The model server wants a valid key; {mend}. {said}")
    is_about_tools = str(details.get("param")).startswith("tools")
    if (status == 413 or codes & _TOO_LONG or _SAYS_TOO_LONG.search(words)) and not is_about_tools:
        return ContextOverflow(f"The conversation is too long for the model. {said}")
    if codes & _REFUSED:
        return OutlastError("model_refused", f"The model declined to answer: {words}")
    may_pass = status in (408, 409, 429) or (status >= 500 and status != 501)
    if {"true": True, "false": False}.get(headers.get("x-should-retry", ""), may_pass):
        return Outage("rate_limited" if status == 429 else "model_unavailable", said, _retry_after(headers))
    if status in (404, 405, 501):
        return OutlastError("request_refused", f"Check the model's name, address and api. {said}")
    return OutlastError("request_refused", said)


def _details(error: object) -> Mapping[str, object]:
    if isinstance(error, list) and error:
        return _details(error[0])
    if not isinstance(error, dict):
        return {"message": error}
    return _details(error["error"]) if error.get("error") and not error.get("message") else error


def _implied_status(codes: set[str]) -> int:
    for code in codes:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    if any(code.startswith("rate_limit") for code in codes):
        return 429
    return 400 if any(code.startswith(("invalid_", "unsupported_", "image_")) for code in codes) else 500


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

"""The secrets in this process's own variables, which no log line or error message may show."""

import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote

from outlast.core.text import mask

_SECRET_NAME = re.compile(r"(KEY|SECRET|TOKENS?|PASSWORD|PWD|CREDENTIALS?|HEADERS|CONNECTION_STRING)(_|$)")
_NOT_SECRET = re.compile(r"^(OLD)?PWD$|_(PATH|FILE)$")
_SHORTEST_SECRET = 8
"""Shorter values are not taken for secrets, or `MAX_TOKENS=100` would mask every 100."""


def without_secrets(error: str) -> str:
    """The error with this process's secrets masked, since libraries quote URLs and headers in errors."""
    return mask(error, as_errors_quote(secrets_in_environment()))


def secrets_in_environment() -> list[str]:
    values = [os.environ.get("OUTLAST_WEBHOOK_URL", "")]
    values += [entry.partition(":")[2].strip() for entry in os.environ.get("OUTLAST_TOKENS", "").split(",")]
    values += [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and not _NOT_SECRET.search(name)
    ]
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def as_errors_quote(secrets: Iterable[str]) -> set[str]:
    """Each secret as it is, and escaped as in a `repr`, in JSON and in a URL."""
    return {
        form
        for secret in secrets
        for form in (
            secret,
            repr(secret)[1:-1],
            json.dumps(secret)[1:-1],
            quote(secret, "", errors="replace"),
        )
    }

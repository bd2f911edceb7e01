"""Runs before every route: the site check, the token and its role, size limits and safety headers.

A browser trades its token for two passes. A cookie is sent to every port of a host, so the pass in the cookie
opens only the desk's own code. The pass that opens the API stays in the page's storage, which browsers keep
apart by port.
"""

import base64
import hashlib
import logging
import re
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outlast.core.errors import OutlastError
from outlast.core.text import digest, preview
from outlast.web.errors import failure
from outlast.web.roles import check_role
from outlast.web.tokens import AccessTokens

logger = logging.getLogger("outlast.desk")

STATIC = Path(__file__).with_name("static")
START_PATH = "/api/tasks"
DOWNLOAD_PATHS = ("/api/task/file", "/api/task/patch", "/api/task/archive")
FORGE_WEBHOOK_PATH = "/api/forge-webhook"
SESSION_PATH = "/api/session"
MAX_BODY_BYTES = 16 * 2**20
_POLLED = ("/api/attention", "/api/board", "/api/inbox", "/api/task/pending", "/api/workers")
"""What each open page asks for every few seconds. These would drown the log, so they are debug lines."""


def _inline(tag: str, page: str) -> str:
    """The hash by which a policy allows the one inline script or style of a page."""
    [text] = re.findall(rf"<{tag}>(.*?)</{tag}>", (STATIC / page).read_text("utf-8"), re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_NOTHING_ELSE = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# The sign-in page can load nothing without a token, so its script and style are inline.
_SIGN_IN_POLICY = (
    f"{_NOTHING_ELSE}; connect-src 'self'; img-src data:; "
    f"script-src {_inline('script', 'sign-in.html')}; style-src {_inline('style', 'sign-in.html')}"
)
_HEADERS = {
    "Content-Security-Policy": f"{_NOTHING_ELSE}; script-src 'self' {_inline('script', 'index.html')}; "
    "style-src 'self'; img-src 'self' data:; connect-src 'self'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def cookie_name(request: Request) -> str:
    """The name differs by host and port, so that signing in to one desk does not sign out of another."""
    return "outlast-" + digest(request.headers.get("host", ""), 8)


class Guard:
    def __init__(self, app: ASGIApp, tokens: AccessTokens, max_upload_bytes: int) -> None:
        self._app, self._tokens, self._max_upload_bytes = app, tokens, max_upload_bytes
        self._sign_in = (STATIC / "sign-in.html").read_text("utf-8")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                _log(request, message["status"])
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        try:
            _check_site(request)
            # The webhook's route needs no token, since it checks the signature itself.
            if not (scope["path"] == FORGE_WEBHOOK_PATH and "x-hub-signature-256" in request.headers):
                request.state.by = name = self._caller(request)
                check_role(name, self._tokens.role_of(name), request.method, scope["path"])
            receive = self._limited(request, receive)
        except OutlastError as error:
            await self._refusal(request, error)(scope, receive, send_safely)
        else:
            await self._app(scope, receive, send_safely)

    def _caller(self, request: Request) -> str:
        path, tokens = request.scope["path"], self._tokens
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        name = None
        if scheme.lower() == "bearer":
            name = tokens.name_of(given.strip())
            if name is None and path != SESSION_PATH:  # A pass cannot renew itself.
                name = tokens.holder_of(given, "api")
        elif request.method == "GET" and path in DOWNLOAD_PATHS:
            query, _, ticket = request.scope["query_string"].decode("latin-1").rpartition("&ticket=")
            name = tokens.holder_of(ticket, f"download {path}?{query}")
        elif request.method == "GET" and (path in ("/", "/openapi.json") or path.startswith("/static/")):
            name = tokens.holder_of(request.cookies.get(cookie_name(request), ""), "page")
        if name is None:
            raise OutlastError(
                "unauthorized",
                "Send `Authorization: Bearer TOKEN`; the link that `outlast serve` prints ends in a token",
            )
        return name

    def _limited(self, request: Request, receive: Receive) -> Receive:
        is_upload = request.scope["path"] == START_PATH
        room = limit = self._max_upload_bytes if is_upload else MAX_BODY_BYTES
        fix = "attach less, or raise OUTLAST_MAX_UPLOAD_BYTES" if is_upload else "send less"
        too_large = OutlastError("too_large", f"The request is over the limit of {limit:,} bytes; {fix}")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large

        async def counting() -> Message:
            nonlocal room
            message = await receive()
            room -= len(message.get("body", b""))
            if room < 0:
                raise too_large
            return message

        return counting

    def _refusal(self, request: Request, error: OutlastError) -> Response:
        response: Response = failure(error.kind, error.message)
        if request.scope["path"] in ("/", "/sign-in") and "text/html" in request.headers.get("accept", ""):
            page = self._sign_in.replace("{refusal}", error.kind)
            policy = {"Content-Security-Policy": _SIGN_IN_POLICY}
            response = HTMLResponse(page, response.status_code, policy)
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _log(request: Request, status: int) -> None:
    """Of the query, only the task's id is logged, since the rest may hold a ticket."""
    by, task = getattr(request.state, "by", "-"), request.query_params.get("id")
    address = request.client.host if request.client else "-"
    about = f" task={preview(task, 200)!r}" if task else ""
    path = preview(request.scope["path"], 200)
    is_routine = status < 400 and (path in _POLLED or path.startswith("/static/"))
    level = logging.DEBUG if is_routine else logging.INFO
    logger.log(level, "%s %r %d by=%r from=%s%s", request.method, path, status, by, address, about)


def _check_site(request: Request) -> None:
    """Refuse a request from another site. Another port of this host counts as another site too."""
    headers = request.headers
    own = (f"http://{headers.get('host')}", f"https://{headers.get('host')}")
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin") or (
        headers.get("origin", own[0]) not in own
    ):
        raise OutlastError(
            "other_site", "Requests from other sites are refused; a proxy must pass the Host header on"
        )

"""The routes, put together behind the guard."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from outlast.client import Client
from outlast.core.contracts import Failure
from outlast.web import approvals, board, changes, desk, downloads, files, forge_webhook, starting, tasks
from outlast.web.errors import explain_errors
from outlast.web.guard import DOWNLOAD_PATHS, STATIC, Guard
from outlast.web.settings import WebSettings
from outlast.web.tokens import AccessTokens

_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Failure, "description": "The request was refused."},
    "5XX": {"model": Failure, "description": "A fault of the deployment. A 503 may pass."},
}


def create_app(client: Client, tokens: AccessTokens, settings: WebSettings) -> ASGIApp:
    app = FastAPI(
        title="Outlast",
        version=version("outlast"),
        summary="Start, follow, steer and approve durable agent tasks.",
        docs_url=None,  # FastAPI's two documentation pages load their code from other sites.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"exclude": lambda scope: scope["path"] in DOWNLOAD_PATHS},  # A query may hold a ticket.
        responses=_FAILURES,
        # This only puts the bearer scheme in the OpenAPI description. `Guard` checks the token.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.client, app.state.tokens, app.state.settings = client, tokens, settings
    app.state.changes = changes.ChangesCache()
    explain_errors(app)
    for module in (starting, board, tasks, approvals, files, downloads, desk, forge_webhook):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=STATIC))
    return Guard(app, tokens, settings.max_upload_bytes)

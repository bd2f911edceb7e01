"""Routes that the web desk needs for itself."""

import asyncio
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from temporalio.envconfig import ClientConfig

from outlast.client import Client
from outlast.client.listing import inbox
from outlast.core.workers import AgentInfo
from outlast.temporal import embedded, rpc
from outlast.web.bodies import About, Attention, SessionKey, Workers
from outlast.web.context import MAX_AGE_S, Caller, KnownTokens, Outlast
from outlast.web.guard import SESSION_PATH, STATIC, cookie_name
from outlast.web.settings import WebSettings

SESSION_S = 30 * 24 * 3600

router = APIRouter(tags=["desk"])


@router.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(STATIC / "index.html")


@router.post(SESSION_PATH)
async def sign_in(request: Request, response: Response, tokens: KnownTokens, by: Caller) -> SessionKey:
    """Trade a token for what a browser keeps in its place. Withdrawing the token ends the session."""
    response.set_cookie(
        cookie_name(request),
        tokens.issue(by.name, "page", SESSION_S),
        max_age=SESSION_S,
        httponly=True,
        samesite="strict",
        secure=request.headers.get("origin", "").startswith("https:"),
    )
    return SessionKey(key=tokens.issue(by.name, "api", SESSION_S))


@router.get("/api/about")
async def about(request: Request, client: Outlast, tokens: KnownTokens, by: Caller) -> About:
    settings: WebSettings = request.app.state.settings
    link = await asyncio.to_thread(_workflows_page, client, settings)
    return About(
        name=by.name,
        role=tokens.role_of(by.name),
        temporal_ui=link,
        max_upload_bytes=settings.max_upload_bytes,
        currency=client.settings.currency,
    )


@router.get("/api/workers")
async def workers(client: Outlast) -> Workers:
    """Whether a worker has polled the task queue lately."""
    return Workers(polling=await client.has_worker())


@router.get("/api/agents")
async def agents(client: Outlast) -> list[AgentInfo]:
    """The agents that workers serve now, the default one first."""
    return await client.agents()


@router.get("/api/attention")
async def attention(client: Outlast) -> Attention:
    """What the desk's top bar shows."""
    rows, has_worker = await asyncio.gather(client.index.open(max_age_s=MAX_AGE_S), client.has_worker())
    return Attention(waiting=len(inbox.approvals(rows)) + len(inbox.questions(rows)), has_worker=has_worker)


def _workflows_page(client: Client, settings: WebSettings) -> str | None:
    if settings.temporal_ui:
        address = str(settings.temporal_ui).rstrip("/")
    elif not rpc.is_configured() and (server := embedded.running(client.settings.home)):
        address = server.ui_url
    else:
        return None
    namespace = ClientConfig.load_client_connect_config().get("namespace") or "default"
    return f"{address}/namespaces/{quote(namespace, safe='')}/workflows"

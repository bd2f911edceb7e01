"""The webhook by which GitHub or Gitea wakes the bot early. The bot trusts nothing in its body."""

import hmac
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Request
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError
from temporalio.service import RPCError

from outlast.bot.protocol import WAKE_SIGNAL
from outlast.core.errors import OutlastError
from outlast.core.queues import bot_queue
from outlast.temporal import rpc
from outlast.web.context import Outlast
from outlast.web.guard import FORGE_WEBHOOK_PATH
from outlast.web.settings import WebSettings

router = APIRouter(tags=["bot"])


class _Event(BaseModel):
    repository: str = Field(validation_alias=AliasPath("repository", "html_url"), max_length=500)
    commit: str = Field(
        "", validation_alias=AliasChoices("sha", AliasPath("check_run", "head_sha")), max_length=64
    )


@router.post(FORGE_WEBHOOK_PATH, status_code=204)
async def forge_webhook(
    request: Request, client: Outlast, x_hub_signature_256: Annotated[str, Header()] = ""
) -> None:
    """Wake the bot. This takes no token, but a signature made with `OUTLAST_FORGE_WEBHOOK_SECRET`."""
    settings: WebSettings = request.app.state.settings
    secret, body = settings.forge_webhook_secret, await request.body()
    expected = secret and "sha256=" + hmac.digest(secret.get_secret_value().encode(), body, "sha256").hex()
    if not (expected and hmac.compare_digest(expected.encode(), x_hub_signature_256.encode())):
        raise OutlastError(
            "unauthorized", "Give the webhook and OUTLAST_FORGE_WEBHOOK_SECRET the same secret"
        )
    try:
        event = _Event.model_validate_json(body)
    except ValidationError:
        raise OutlastError("bad_input", "Send the events of a repository, as application/json") from None
    watcher = (await client.temporal()).get_workflow_handle(
        bot_queue(client.settings.task_queue, event.repository)
    )
    # There may be no bot for that repository. If there is one, its next poll finds the change anyway.
    with suppress(RPCError):
        await watcher.signal(WAKE_SIGNAL, event.commit, rpc_timeout=rpc.RPC_TIMEOUT)

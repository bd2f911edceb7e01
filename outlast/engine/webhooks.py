"""Webhooks, signed by the Standard Webhooks scheme."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from outlast.core.contracts import Event
from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.core.text import digest

if TYPE_CHECKING:
    from standardwebhooks import Webhook

TIMEOUT_S = 15


def signer(settings: Settings) -> "Webhook":
    """The object that signs webhooks. Raises if the URL or the secret is missing or malformed."""
    from standardwebhooks import Webhook

    if not (settings.webhook_url or "").startswith(("http://", "https://")):
        raise OutlastError("bad_setting", "OUTLAST_WEBHOOK_URL must start with http:// or https://")
    if settings.webhook_secret:
        with suppress(ValueError, RuntimeError):
            return Webhook(settings.webhook_secret.get_secret_value())
    raise OutlastError(
        "bad_setting", "Set OUTLAST_WEBHOOK_SECRET to whsec_ and the output of `openssl rand -base64 32`"
    )


async def send(settings: Settings, delivery: str, event: Event) -> None:
    import httpx2

    body, sent_at = event.model_dump_json(), datetime.now(UTC)
    message_id = f"msg_{digest(delivery, 32)}"
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(sent_at.timestamp())),
        "webhook-signature": signer(settings).sign(message_id, sent_at, body),
    }
    # Errors leave the URL out, since it may hold a token.
    try:
        async with (
            httpx2.AsyncClient(timeout=TIMEOUT_S) as client,
            client.stream("POST", settings.webhook_url or "", content=body, headers=headers) as response,
        ):
            status = response.status_code
    except httpx2.HTTPError as error:
        raise Outage("webhook_failed", f"The receiver cannot be reached ({type(error).__name__})") from None
    if status == httpx2.codes.GONE:
        raise OutlastError("webhook_refused", "The receiver answered 410 Gone")
    if not httpx2.codes.is_success(status):
        raise Outage("webhook_failed", f"The receiver answered {status}")

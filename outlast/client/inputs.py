"""Checking what a caller gives, before anything is sent or stored."""

import asyncio
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from outlast.core.contracts import explain
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import OutlastError
from outlast.core.media import MediaSource, read_media
from outlast.core.text import well_formed
from outlast.storage.checkpoints.actions import Actor
from outlast.storage.checkpoints.records import StoredMessage

M = TypeVar("M", bound=BaseModel)

By = str | Actor | None
"""Who acts. A plain name is recorded as claimed, and so is the default: the user that runs the program."""

MAX_TEXT_CHARACTERS = 64_000_000


def checked(kind: type[M], **fields: Any) -> M:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise OutlastError(BAD_INPUT, explain(error)) from None


def actor(by: By) -> Actor:
    return by if isinstance(by, Actor) else checked(Actor, name=by) if by else Actor.user()


def name_of(by: By) -> str | None:
    return by.name if isinstance(by, Actor) else by


def checked_text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise OutlastError(
            "too_long", f"The text is over {MAX_TEXT_CHARACTERS:,} characters; attach it as a file"
        )
    return well_formed(text)


async def message_content(text: str | None, media: Sequence[MediaSource]) -> StoredMessage | None:
    if not media:
        return None if text is None else StoredMessage(text=checked_text(text))
    files = await asyncio.to_thread(read_media, media)
    # Empty text would only let the task go on.
    words = checked_text(text) if text and text.strip() else ", ".join(file.name for file in files)
    return StoredMessage(text=words, media=files)

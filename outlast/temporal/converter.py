"""Fits a user's data converter for Outlast's messages, keeping their payload codec and failure converter."""

import dataclasses
import json
import pkgutil
import warnings
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import DataConverter, PayloadCodec

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.core.workers import AgentInfo


class _LenientConverter(PydanticPayloadConverter):
    """Reads lone surrogates as `?`. JavaScript and Java send one when they cut a text inside an emoji.

    Pydantic refuses such JSON, and Temporal would then drop the signal, or retry the workflow task for ever.
    """

    def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        try:
            return super().from_payloads(payloads, type_hints)
        except ValidationError:
            return super().from_payloads([_without_lone_surrogates(each) for each in payloads], type_hints)


def _without_lone_surrogates(payload: Payload) -> Payload:
    if payload.metadata.get("encoding") != b"json/plain":
        return payload
    data = json.dumps(json.loads(payload.data), ensure_ascii=False).encode(errors="replace")
    return Payload(metadata=payload.metadata, data=data)


def with_pydantic(converter: DataConverter) -> DataConverter:
    return dataclasses.replace(converter, payload_converter_class=_LenientConverter)


def copy_with_pydantic(client: Client) -> Client:
    """Shares the connection, and leaves the user's client as it is."""
    return without_plugins(client, with_pydantic(client.data_converter))


def without_plugins(client: Client, converter: DataConverter | None = None) -> Client:
    """Keeps what the plugins have configured, but does not hand them on to a worker."""
    config = client.config(active_config=True)
    config["data_converter"], config["plugins"] = converter or client.data_converter, []
    return Client(**config)


def configured(settings: Settings) -> DataConverter:
    """With the codec that `OUTLAST_CODEC` names, if any."""
    if not settings.codec:
        return with_pydantic(DataConverter.default)
    try:
        named = pkgutil.resolve_name(settings.codec)
    except (ImportError, AttributeError, ValueError) as error:
        raise OutlastError("bad_setting", f"OUTLAST_CODEC cannot be imported: {error}") from None
    if isinstance(named, PayloadCodec):
        named = DataConverter(payload_codec=named)
    if not isinstance(named, DataConverter):
        raise OutlastError(
            "bad_setting", "OUTLAST_CODEC must name an instance of PayloadCodec or DataConverter"
        )
    return with_pydantic(named)


def require_pydantic(converter: DataConverter) -> None:
    """A worker uses its client's converter, which a plugin cannot replace any more."""
    sample, payloads = AgentInfo(name="sample"), converter.payload_converter
    try:
        with warnings.catch_warnings(
            action="error"
        ):  # Temporal's default takes it for pydantic 1, and warns.
            payloads.from_payloads(payloads.to_payloads([sample]), [AgentInfo])
    except Exception:
        raise OutlastError(
            "bad_converter",
            "The Temporal client's data converter cannot convert pydantic models: give the plugin to "
            "`Client.connect`, or build the converter on `temporalio.contrib.pydantic`",
        ) from None

"""Fits a user's data converter for Outlast's messages, keeping their payload codec and failure converter."""

import dataclasses
import json
import pkgutil
import warnings
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
    PayloadCodec,
)

from outlast.core.contracts import TOO_DEEP
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.core.workers import AgentInfo


class _JsonConverter(PydanticJSONPlainPayloadConverter):
    """Pydantic's converter, but the JSON that pydantic refuses goes through the standard library unchanged.

    That is text with a lone surrogate, and very deep nesting. Temporal's default converter carries both, so a
    user's own workflows may rely on it. A converter that raised would stall the workflow or drop the signal.
    """

    def to_payload(self, value: Any) -> Payload | None:
        try:
            return super().to_payload(value)
        except PydanticSerializationError:
            data = json.dumps(value, separators=(",", ":"), default=to_jsonable_python)
            return Payload(metadata={"encoding": self.encoding.encode()}, data=data.encode())

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        try:
            return super().from_payload(payload, type_hint)
        except ValidationError as error:
            if error.errors()[0]["type"] != "json_invalid":
                raise
        try:
            value = json.loads(payload.data)
        except RecursionError:
            value = TOO_DEEP
        return TypeAdapter(type_hint or Any).validate_python(value)


class _PayloadConverter(CompositePayloadConverter):
    def __init__(self) -> None:
        defaults = DefaultPayloadConverter.default_encoding_payload_converters
        super().__init__(
            *(_JsonConverter() if isinstance(each, JSONPlainPayloadConverter) else each for each in defaults)
        )


def with_pydantic(converter: DataConverter) -> DataConverter:
    return dataclasses.replace(converter, payload_converter_class=_PayloadConverter)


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
        # Temporal's default converter takes the sample for a model of pydantic 1, and only warns.
        with warnings.catch_warnings(action="error"):
            payloads.from_payloads(payloads.to_payloads([sample]), [AgentInfo])
    except Exception:
        raise OutlastError(
            "bad_converter",
            "The Temporal client's data converter cannot convert pydantic models: give the plugin to "
            "`Client.connect`, or build the converter on `temporalio.contrib.pydantic`",
        ) from None

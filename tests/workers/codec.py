"""Payload codecs, which `OUTLAST_CODEC` can name."""

import os
import signal

from cryptography.fernet import Fernet
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec


class Encrypting(PayloadCodec):
    _cipher = Fernet(b"0" * 43 + b"=")

    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"encrypted"}, data=self._cipher.encrypt(each.SerializeToString()))
            for each in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(self._cipher.decrypt(each.data))
            if each.metadata["encoding"] == b"encrypted"
            else each
            for each in payloads
        ]


class Fatal(PayloadCodec):
    """Kills its process in the workflow task that brings the word "fatal"."""

    async def encode(self, payloads):
        return list(payloads)

    async def decode(self, payloads):
        if any(b"fatal" in each.data for each in payloads):
            os.kill(os.getpid(), signal.SIGKILL)
        return list(payloads)


encrypting = DataConverter(
    payload_codec=Encrypting(), failure_converter_class=DefaultFailureConverterWithEncodedAttributes
)
fatal = Fatal()

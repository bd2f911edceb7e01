"""Makes a sandbox's programs trust more certificate authorities than the system's."""

from __future__ import annotations

import binascii
import os
import re
import struct
from contextlib import suppress
from hashlib import sha1

CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
SYSTEM_CA_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
JAVA_OPTIONS = "JAVA_TOOL_OPTIONS"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END")


def trust(certificates: str, directory: str) -> tuple[dict[str, str], str]:
    """Write the bundles into `directory`. Returns the variables that name them, and an option for the JVM."""
    system = b""
    for path in (os.environ.get("SSL_CERT_FILE", ""), *SYSTEM_CA_FILES):
        with suppress(OSError), open(path, "rb") as file:
            system = file.read()
            break
    pem = system + b"\n" + certificates.encode()
    bundle, key_store = (os.path.join(directory, f"ca-certificates.{kind}") for kind in ("pem", "jks"))
    for path, content in ((bundle, pem), (key_store, _java_key_store(pem))):
        with open(path, "wb") as sink:
            sink.write(content)
    return dict.fromkeys(CA_VARIABLES, bundle), f"-Djavax.net.ssl.trustStore={key_store}"


def _java_key_store(pem: bytes) -> bytes:
    """The certificates as a JKS store, which every JVM reads with no password. No JVM takes a PEM store."""
    entries = []
    for number, text in enumerate(_CERTIFICATE.findall(pem)):
        with suppress(binascii.Error):
            alias, der = b"%d" % number, binascii.a2b_base64(text)
            head = struct.pack(f">IH{len(alias)}sQH5sI", 2, len(alias), alias, 0, 5, b"X.509", len(der))
            entries.append(head + der)
    store = struct.pack(">III", 0xFEEDFEED, 2, len(entries)) + b"".join(entries)
    # The format's checksum covers the usual password and these fixed words.
    return store + sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store).digest()

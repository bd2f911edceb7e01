"""A sandbox's own certificate authority, with which the proxy reads that sandbox's HTTPS requests.

No one else trusts it, and its key stays outside the sandbox.
"""

import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from outlast.sandboxes.network.hosts import LOCALHOST, Host
from outlast.sandboxes.network.protocol import AUTHORITY_CERTIFICATE, AUTHORITY_KEY

_ISSUER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Outlast sandbox proxy")])
_SUBJECT = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Outlast sandbox proxy")])
_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=True,
    crl_sign=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


def create_authority(directory: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _certificate_for(_ISSUER, key, issuer_key=key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .sign(key, hashes.SHA256())
    )
    (directory / AUTHORITY_KEY).touch(0o600)
    (directory / AUTHORITY_KEY).write_bytes(_as_pem(key))
    (directory / AUTHORITY_CERTIFICATE).write_bytes(certificate.public_bytes(_PEM))


def server_context(directory: Path, host: Host) -> ssl.SSLContext:
    """The TLS context with which the proxy answers the sandbox in `host`'s name."""
    issuer_key = serialization.load_pem_private_key((directory / AUTHORITY_KEY).read_bytes(), None)
    assert isinstance(issuer_key, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    # When npm reaches an IP address through a proxy, it checks the certificate against the name `localhost`.
    aliases = LOCALHOST if host.name in LOCALHOST else ["localhost"] if host.address else []
    hosts = map(Host, dict.fromkeys([host.name, *aliases]))
    names = [x509.IPAddress(each.address) if each.address else x509.DNSName(each.name) for each in hosts]
    certificate = (
        _certificate_for(_SUBJECT, key, issuer_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with tempfile.NamedTemporaryFile(dir=directory, buffering=0) as chain:  # `ssl` loads only from files.
        chain.write(_as_pem(key) + certificate.public_bytes(_PEM))
        context.load_cert_chain(chain.name)
    return context


def _certificate_for(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, issuer_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(_ISSUER)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer_id, critical=False)
    )


def _as_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

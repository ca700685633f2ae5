"""Make the server's TLS certificates, and the keys with which SuperNodes sign in."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

LIFETIME = timedelta(days=3650)
_USAGES = dict.fromkeys(
    (
        *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
        *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
    ),
    False,
)


def server_certificates(hosts: Iterable[str]) -> tuple[bytes, bytes, bytes]:
    """Return a new authority's certificate, the server's certificate and its key, as PEM.

    The authority's own key is dropped, so it can never sign for anyone else.
    """
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority, server = (
        x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Sojourn {name}")])
        for name in ("authority", "server")
    )

    def issue(name: x509.Name, key: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> bytes:
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder(
                *(authority, name, key.public_key(), x509.random_serial_number()),
            )
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + LIFETIME)
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *more,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs = x509.KeyUsage(**_USAGES | {"key_cert_sign": True})
    names = x509.SubjectAlternativeName(map(_general_name, dict.fromkeys(hosts)))
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        issue(authority, authority_key, x509.BasicConstraints(True, 0), signs),
        issue(server, server_key, x509.BasicConstraints(False, None), names, serves),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def node_key() -> tuple[bytes, str]:
    """Return a new private and public key, in the OpenSSH formats that Flower reads."""
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    return private, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def as_registered(public_key: str) -> bytes:
    """Return a node's key as the SuperLink lists it. Raise ValueError for another kind of key."""
    key = serialization.load_ssh_public_key(public_key.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("it is not an elliptic-curve key")
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)

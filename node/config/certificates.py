"""Self-signed TLS certificates, trusted only because the registry lists them."""

import datetime
import hashlib
from functools import cache, lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# The registry, not the calendar, ends a certificate's life, so a wrong clock locks nobody out.
_FROM = datetime.datetime(1970, 1, 2)
_UNTIL = datetime.datetime(9999, 12, 31)
_NO_AUTHORITY = x509.BasicConstraints(ca=False, path_length=None)
_SIGNATURE_BYTES = 64


def _common_name(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def issue(secret: bytes) -> bytes:
    """The certificate for an Ed25519 key, as DER."""
    key = Ed25519PrivateKey.from_private_bytes(secret)
    name = _common_name(key.public_key().public_bytes_raw())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, _FROM, _UNTIL)
    certificate = builder.add_extension(_NO_AUTHORITY, critical=True).sign(key, None)
    return certificate.public_bytes(serialization.Encoding.DER)


@cache
def _pattern() -> tuple[bytes, bytes]:
    """A certificate and its public key. All others differ from it only by their keys."""
    key = Ed25519PrivateKey.from_private_bytes(bytes(32)).public_key()
    return issue(bytes(32)), key.public_bytes_raw()


@lru_cache(maxsize=4096)
def is_sound(certificate: bytes) -> bool:
    """Whether it is, byte for byte, what `issue` makes, so that it may be a trust anchor.

    OpenSSL looks anchors up by subject. A member that listed another's subject, or a copy of its
    certificate with one unsigned bit changed, could lock that one out.
    """
    pattern, its_key = _pattern()
    key = certificate[pattern.index(its_key) :][: len(its_key)]
    expected = pattern.replace(_common_name(its_key).encode(), _common_name(key).encode())
    if certificate[:-_SIGNATURE_BYTES] != expected.replace(its_key, key)[:-_SIGNATURE_BYTES]:
        return False
    try:
        parsed = x509.load_der_x509_certificate(certificate)
        parsed.verify_directly_issued_by(parsed)
    except (ValueError, InvalidSignature):
        return False
    return True


def as_pem(secret: bytes, certificate: bytes) -> bytes:
    """The key and its certificate, as OpenSSL loads them."""
    pem = serialization.Encoding.PEM
    key = Ed25519PrivateKey.from_private_bytes(secret).private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return key + x509.load_der_x509_certificate(certificate).public_bytes(pem)

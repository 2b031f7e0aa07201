"""Self-signed TLS certificates, trusted only because the registry lists them."""

import datetime
import hashlib
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

# The registry, not the calendar, ends a certificate's life, so a wrong clock locks nobody out.
_FROM = datetime.datetime(1970, 1, 2)
_UNTIL = datetime.datetime(9999, 12, 31)
_NO_AUTHORITY = x509.BasicConstraints(ca=False, path_length=None)


def _subject(key: Ed25519PublicKey) -> x509.Name:
    name = hashlib.sha256(key.public_bytes_raw()).hexdigest()
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def issue(secret: bytes) -> bytes:
    """The certificate for an Ed25519 key, as DER."""
    key = Ed25519PrivateKey.from_private_bytes(secret)
    subject = _subject(key.public_key())
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, _FROM, _UNTIL)
    certificate = builder.add_extension(_NO_AUTHORITY, critical=True).sign(key, None)
    return certificate.public_bytes(serialization.Encoding.DER)


@lru_cache(maxsize=4096)
def is_sound(certificate: bytes) -> bool:
    """Whether a member's certificate may be a trust anchor.

    Its subject must follow from its key: OpenSSL looks anchors up by subject, so a member that
    copied another's could lock that one out.
    """
    try:
        parsed = x509.load_der_x509_certificate(certificate)
        key = parsed.public_key()
        parsed.verify_directly_issued_by(parsed)
        return (
            isinstance(key, Ed25519PublicKey)
            and parsed.subject == _subject(key)
            and [extension.value for extension in parsed.extensions] == [_NO_AUTHORITY]
        )
    except (
        ValueError,
        TypeError,
        InvalidSignature,
        UnsupportedAlgorithm,
        x509.InvalidVersion,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
    ):
        return False


def as_pem(secret: bytes, certificate: bytes) -> bytes:
    """The key and its certificate, as OpenSSL loads them."""
    pem = serialization.Encoding.PEM
    key = Ed25519PrivateKey.from_private_bytes(secret).private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return key + x509.load_der_x509_certificate(certificate).public_bytes(pem)

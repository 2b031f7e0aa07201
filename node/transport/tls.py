"""TLS 1.3 contexts that show one identity and trust only the certificates they are given."""

import hashlib
import ssl
from collections.abc import Collection
from pathlib import Path

from fedjury.node.config import certificates
from fedjury.node.config.identity import Identity
from fedjury.roles.storage import files

MAX_PINNED = 4096


class Credential:
    def __init__(self, identity: Identity, private: Path) -> None:
        """OpenSSL loads a key only from a file. It is kept, so that a full disk stops no link."""
        self.certificate = identity.certificate
        self.file = private / f"tls-{hashlib.sha256(self.certificate).hexdigest()[:16]}.pem"
        self._pinned: dict[bytes, ssl.SSLContext] = {}
        if not self.file.exists():
            files.write(self.file, [certificates.as_pem(identity.tls, self.certificate)])

    def for_callers(self, trusted: Collection[bytes]) -> ssl.SSLContext:
        context = self._context(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), trusted)
        context.num_tickets = 0  # Every caller proves its key afresh.
        return context

    def for_calling(self, certificate: bytes) -> ssl.SSLContext:
        if certificate not in self._pinned:
            if len(self._pinned) >= MAX_PINNED:
                self._pinned.clear()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._pinned[certificate] = self._context(context, [certificate])
        return self._pinned[certificate]

    def _context(self, context: ssl.SSLContext, trusted: Collection[bytes]) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.file)
        for certificate in filter(certificates.is_sound, trusted):
            context.load_verify_locations(cadata=certificate)
        return context


def peer_certificate(connection: ssl.SSLObject | None) -> bytes:
    return (connection and connection.getpeercert(binary_form=True)) or b""

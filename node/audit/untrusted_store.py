"""What a home or a bundle stores, read as it is and not yet verified."""

from pathlib import Path

from fedjury.node.audit.untrusted_database import UntrustedDatabase, blob, decoded
from fedjury.node.config.home import Home
from fedjury.node.store.database import FORMAT, Removed
from fedjury.protocol.job import Job


class UntrustedStore:
    def __init__(self, folder: Path) -> None:
        """Raises FedjuryError."""
        self.files = Home(folder)
        """A bundle names its ledger, store and models as a home does."""
        self.database = UntrustedDatabase(self.files.store, FORMAT)
        self.finished: dict[bytes, int] = {}
        """The last round of each job that the store claimed to have when it was opened."""
        for job, round in self.database.rows("outcomes", "job, round"):
            if isinstance(round, int):
                self.finished[blob(job)] = max(round, self.finished.get(blob(job), 0))

    def close(self) -> None:
        self.database.close()

    def job(self, job: bytes) -> bytes | None:
        return self._body("jobs", job=job)

    def true_job(self, job: bytes) -> Job | None:
        """A job's id, which the ledger shows, is its hash."""
        kept = decoded(Job, self.job(job))
        return kept if kept and kept.id == job else None

    def keys(self, job: bytes) -> dict[bytes, bytes]:
        rows = self.database.rows("keys", "fingerprint, key", job=job)
        return {blob(fingerprint): blob(key) for fingerprint, key in rows}

    def messages(self, job: bytes, round: int) -> dict[bytes, bytes]:
        rows = self.database.rows("letters", "id, envelope", job=job, round=round)
        return {blob(name): blob(envelope) for name, envelope in rows}

    def outcome(self, job: bytes, round: int) -> bytes | None:
        return self._body("outcomes", job=job, round=round)

    def figures(self, job: bytes) -> bytes | None:
        return self._body("items", job=job, item="figures")

    def removed(self, job: bytes) -> Removed:
        return decoded(Removed, self._body("items", job=job, item="removed")) or Removed()

    def faults(self, job: bytes) -> list[bytes]:
        return [blob(body) for (body,) in self.database.rows("faults", "body", job=job)]

    def model(self, model: bytes) -> Path:
        return self.files.models / f"{model.hex()}.safetensors"

    def _body(self, table: str, **where: object) -> bytes | None:
        rows = self.database.rows(table, "body", **where)
        return blob(rows[0][0]) if rows else None

"""The ledger's entries, each as a row that people can read."""

from collections import deque
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedjury.contracts.database import Database
from fedjury.contracts.mirror import stored_entries
from fedjury.node.dashboard.wording import counted
from fedjury.protocol import ledger
from fedjury.protocol.ledger import Entry, Event, Motion

JobNames = Mapping[bytes, str]


@dataclass(frozen=True)
class LedgerRow:
    position: int
    entry: Entry
    text: str
    sealed_bytes: int


def window(mirror: Path, last: int, count: int, names: JobNames) -> list[LedgerRow]:
    """Up to `count` entries that end at position `last`, newest first."""
    after = max(0, last - count)
    with closing(Database(mirror, None)) as database:
        entries = list(islice(stored_entries(database, after), last - after))
    return [_row(n, entry, names) for n, entry in enumerate(entries, start=after + 1)][::-1]


def of_job(mirror: Path, job: bytes, count: int, names: JobNames) -> tuple[list[LedgerRow], int]:
    """The newest entries about a job or the members, and how many there are in all."""
    newest: deque[tuple[int, Entry]] = deque(maxlen=count)
    total = 0
    with closing(Database(mirror, None)) as database:
        for position, entry in enumerate(stored_entries(database), start=1):
            subject = getattr(entry.event, "motion", entry.event)
            if getattr(subject, "job", job) == job:
                newest.appendleft((position, entry))
                total += 1
    return [_row(n, entry, names) for n, entry in newest], total


def _row(position: int, entry: Entry, names: JobNames) -> LedgerRow:
    return LedgerRow(position, entry, _event(entry.event, names), _sealed_bytes(entry.event))


def _sealed_bytes(event: Event) -> int:
    if isinstance(event, ledger.Provenance):
        return len(event.data) + len(event.model)
    return len(getattr(event, "sealed", b""))


def _event(event: Event, names: JobNames) -> str:
    match event:
        case ledger.Join():
            return "Joined the federation"
        case ledger.Change():
            return "Changed its keys or addresses"
        case ledger.Vote(motion):
            return f"Voted to {_motion(motion, names)}"
        case ledger.Carried(motion):
            return f"Carried the vote to {_motion(motion, names)}"
        case ledger.Submit(job, roster):
            return f"Proposed {_job(job, names)} for {counted(len(roster), 'site')}"
        case ledger.Approve(job):
            return f"Approved {_job(job, names)}"
        case ledger.Started(job):
            return f"Gave the last approval, which started {_job(job, names)}"
        case ledger.Provenance(job, round):
            return f"Recorded its update and data version for round {round} of {_job(job, names)}"
        case ledger.Settle(job, round, stage, last):
            did = "Closed" if stage == "close" else "Recorded the result of"
            which = "the final test" if last and stage == "record" else f"round {round}"
            signers = counted(len(event.signatures), "witness", "witnesses")
            return f"{did} {which} of {_job(job, names)}, signed by {signers}"
        case ledger.Post(job):
            return f"Posted its part of a secure sum for {_job(job, names)}"
        case ledger.Leave():
            return "Left the federation"
        case ledger.Withdraw(job):
            return f"Withdrew from {_job(job, names)}"
        case ledger.Revoke():
            return "Withdrew an invitation"
        case ledger.Dismiss(job):
            return f"Withdrew an auditor's grant for {_job(job, names)}"
        case ledger.Moved() | ledger.Inherit():
            return "Set up the ledger that the federation moved to"


def _motion(motion: Motion, names: JobNames) -> str:
    match motion:
        case ledger.Invite():
            return f"invite {motion.name or 'a new member'}"
        case ledger.Remove(member):
            return f"remove {member}"
        case ledger.Cancel(job):
            return f"cancel {_job(job, names)}"
        case ledger.Grant(job, auditor):
            return f"let {auditor} audit {_job(job, names)}"


def _job(job: bytes, names: JobNames) -> str:
    return f"“{names[job]}”" if job in names else f"job {job.hex()[:12]}"

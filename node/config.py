"""What an operator sets in node.toml, and what a home remembers of its federation."""

from typing import Literal

from fedjury.protocol.codec import Count, Name, Value
from fedjury.protocol.ledger import Domain, Profile


class Consent(Value, frozen=True):
    """Jobs that this site approves without being asked."""

    submitters: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    """Whole ids, in hex."""

    def covers(self, job: bytes, submitter: str) -> bool:
        return submitter in self.submitters or job.hex() in map(str.lower, self.jobs)


class Config(Value, frozen=True, kw_only=True):
    format: Literal[1]
    listen: str = ""
    """Where to accept peers. Without it the site only dials out."""
    advertise: tuple[str, ...] = ()
    """Where peers reach that port."""
    proxy: str = ""
    dashboard: str = "auto"
    """Where to serve the dashboard: "auto" (a free loopback port), "off", or host:port."""
    threads: Count = 0
    device: str = "auto"
    rules: tuple[str, ...] = ()
    """Files or modules that register rules."""
    data: dict[str, str] = {}
    workloads: dict[str, str] = {}
    consent: Consent = Consent()


class Host(Value, frozen=True):
    """The embedded chain's host, as it was after so many of the ledger's entries."""

    name: Name
    profile: Profile
    position: Count


class Membership(Value, frozen=True):
    format: Literal[1]
    name: Name
    domain: Domain
    host: Host | None

"""What an operator sets in node.toml, and what a home remembers of its federation."""

import itertools
import re
from os.path import normpath
from pathlib import Path
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

from msgspec import Meta

from fedjury.node.config.endpoints import MAX_ENDPOINTS, parse_endpoint
from fedjury.protocol.codec import Count, Name, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Privacy
from fedjury.protocol.ledger import Domain, Profile
from fedjury.protocol.privacy.accounting import MAX_EPSILON
from fedjury.protocol.succession import Move, present_ledger


class Consent(Value, frozen=True):
    """Jobs that this site approves without being asked, if its policy allows them."""

    submitters: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    """Whole ids, in hex."""
    retraining: bool = False
    """Whether to approve a job that only retrains one that this site has approved."""

    def covers(self, job: bytes, submitter: str) -> bool:
        return submitter in self.submitters or job.hex() in map(str.lower, self.jobs)


class Policy(Value, frozen=True):
    """What this site enforces, whatever a job says."""

    privacy: tuple[Privacy, ...] = ("private",)
    epsilon: Annotated[float, Meta(gt=0, le=MAX_EPSILON)] = 10.0
    min_patients: Annotated[int, Meta(ge=1)] = 10
    disjoint: tuple[Name, ...] = ()
    """Data aliases that have no patient in common, so that each has the whole budget."""
    patient_column: str = ""
    """If set, a job on a table must name it, so that no job takes a row for a patient."""


ANY_JOB = Policy(get_args(Privacy), epsilon=MAX_EPSILON, min_patients=1)
"""For tests and experiments, where one machine holds all the data."""


class Config(Value, frozen=True, kw_only=True):
    """`template.py` says what each setting does."""

    format: Literal[1]
    listen: str = ""
    advertise: Annotated[tuple[str, ...], Meta(max_length=MAX_ENDPOINTS)] = ()
    proxy: str = ""
    dashboard: str = "auto"
    confirmations: Annotated[int, Meta(ge=0, le=1000)] | Literal["auto"] = "auto"
    threads: Annotated[int, Meta(ge=0, le=4096)] = 0
    device: str = "auto"
    launcher: tuple[str, ...] = ()
    processes: Annotated[int, Meta(ge=1, le=256)] = 1
    tensorboard: str = ""
    mlflow: str = ""
    spare_updates_mib: Count = 256
    job_models_mib: Count = 10240
    rules: tuple[str, ...] = ()
    data: dict[str, str] = {}
    workloads: dict[str, str] = {}
    consent: Consent = Consent()
    policy: Policy = Policy()

    def check(self) -> None:
        """Raises FedjuryError."""
        if self.listen:
            parse_endpoint(self.listen, any_host=True)
        if self.dashboard not in ("auto", "off"):
            if ":" not in self.dashboard:
                raise FedjuryError(
                    f'`dashboard` is {self.dashboard!r}; write "auto", "off" or host:port'
                )
            parse_endpoint(self.dashboard, any_host=True)
        for endpoint in self.advertise:
            if parse_endpoint(endpoint)[0] in ("0.0.0.0", "::"):
                raise FedjuryError(f"no peer can reach {endpoint}; give this site's real address")
        if bool(self.listen) != bool(self.advertise):
            raise FedjuryError(
                "give both the address to listen on and the one to advertise, "
                "or neither to only dial out"
            )
        if self.proxy and not _is_proxy(self.proxy):
            raise FedjuryError("the proxy is not a URL like http://host:3128; write it so")
        for alias, path in self.data.items():
            if not path.strip():
                raise FedjuryError(f"the data {alias!r} has an empty path; give one, or remove it")
        disjoint = [alias for alias in self.data if alias in self.policy.disjoint]
        for one, other in itertools.permutations(disjoint, 2):
            if Path(normpath(self.data[one])).is_relative_to(normpath(self.data[other])):
                raise FedjuryError(
                    f"the data {other!r} holds all of {one!r}; take one out of `policy.disjoint`"
                )
        for job in self.consent.jobs:
            if len(job) != 64 or job.lower().strip("0123456789abcdef"):
                raise FedjuryError(f"consent takes a job's whole id, of 64 hex digits, not {job!r}")


def _is_proxy(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class Access(Value, frozen=True):
    """How this site reaches an external ledger. Either part may be a secret."""

    format: Literal[1]
    url: str
    token: str = ""

    def __repr__(self) -> str:
        return "Access(...)"

    def public_url(self) -> str:
        """The URL, if nothing in it can be a credential."""
        is_bare = re.fullmatch(r"https?://[\w.:\[\]-]+/?", self.url)
        return self.url if is_bare and not self.token else ""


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
    """None on an external ledger."""
    moves: tuple[Move, ...] = ()
    """From `domain`, the federation's first ledger, to its present one."""

    @property
    def ledger(self) -> Domain:
        return present_ledger(self.domain, self.moves)

    @property
    def host_name(self) -> str:
        return self.host.name if self.host else ""


def check_name(name: str) -> None:
    """Raises FedjuryError."""
    if not (0 < len(name) <= 64 and name.isprintable() and name == name.strip()):
        raise FedjuryError(
            f"{name[:80]!r} cannot be a site's name; give --name 1 to 64 printable characters, "
            "with no space at either end"
        )

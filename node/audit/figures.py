"""The confusion matrix that a site shows, against the secure sum on the ledger."""

from contextlib import suppress

import numpy as np

from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.sealing import AssociatedData, unseal
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.privacy import pooled_counts, secure_sum
from fedjury.protocol.privacy.pooled_counts import FIGURES
from fedjury.protocol.tensors import Array
from fedjury.roles.workloads import final_counts

RETIRED_TOPIC = 2
"""In a job of format 1, each site's one post, whose masks cancel in the sum of all."""


async def check_figures(verified: VerifiedStore, job: Job) -> None:
    """Only the sum can be checked. Whether a site's counts are true, nobody else can tell."""
    session, job_entry = verified.session, verified.job_entry
    stored = session.untrusted.figures(job_entry.id)
    if stored is None:
        return
    add_up = _retired_totals if job.is_retired else _totals
    with suppress(InvalidError):  # Counts that spoil the sum give no figures at all.
        totals, whole = await add_up(verified, job, final_counts.length(job))
        if totals and encode(final_counts.figures(job, np.sum(totals, 0).tolist())) == stored:
            return
        if not whole or session.chain.damaged:
            if not session.running:  # Else it may have finished the sum since the ledger was read.
                verified.skip(None, "the final figures, for want of some sites' shares")
            return
    detail = "the stored ones are not what the shares on the ledger add up to"
    verified.flag(
        "altered", Reference("final figures", b"", job_entry.committed_rounds, ""), detail
    )


async def _totals(verified: VerifiedStore, job: Job, length: int) -> tuple[list[Array], bool]:
    """Of each group that opens, and whether all do."""
    totals, groups = [], secure_sum.count_groups(job)
    for group in groups:
        contributed = pooled_counts.contributions(verified.job_entry, group, FIGURES, length)
        unmaskings = await _unseal(verified, group.members, FIGURES.unmasking, needed=False)
        total = pooled_counts.total(group, contributed or {}, unmaskings.items())
        totals += [] if total is None else [total]
    return totals, len(totals) == len(groups)


async def _retired_totals(verified: VerifiedStore, job: Job, _: int) -> tuple[list[Array], bool]:
    sites = secure_sum.cohort(job)
    shares = await _unseal(verified, sites, RETIRED_TOPIC, needed=True)
    if len(shares) < len(sites):
        return [], False
    try:
        return [pooled_counts.wrapping_sum(shares.values())], True
    except ValueError:
        raise InvalidError("the shares differ in length") from None


async def _unseal(
    verified: VerifiedStore, sites: tuple[str, ...], topic: int, needed: bool
) -> dict[str, bytes]:
    """The posts that open."""
    job_entry, opened = verified.job_entry, {}
    for site in sites:
        sealed = job_entry.posts.get((site, topic))
        if sealed and (key := await verified.key(sealed, job_entry.committed_rounds, site, needed)):
            place = AssociatedData(
                verified.session.registry.domain, job_entry.id, topic, site, "post"
            )
            with suppress(InvalidError):
                opened[site] = unseal(key, place, bytes, sealed)
    return opened

"""The confusion matrix that a site shows, against the masked shares on the ledger."""

from contextlib import suppress

from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.sealing import AssociatedData, unseal
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.privacy import secure_sum
from fedjury.protocol.privacy.secure_sum import Topic
from fedjury.roles.workloads.classifier import summary


async def check_figures(verified: VerifiedStore, job: Job) -> None:
    """Only the sum can be checked. Whether a share is true, nobody but its site can tell."""
    session, job_entry = verified.session, verified.job_entry
    stored, round = session.untrusted.figures(job_entry.id), job_entry.committed_rounds
    if stored is None:
        return
    domain, shares = session.registry.domain, {}
    for member in secure_sum.cohort(job):
        sealed = job_entry.posts.get((member, Topic.FIGURES))
        if sealed is None and session.running:
            return  # The daemon has finished the sum since the ledger was read.
        key = await verified.key(sealed, round, member) if sealed else None
        if not (sealed and key) or session.chain.damaged:
            verified.skip(None, f"the final figures, for want of {member}'s share")
            return
        place = AssociatedData(domain, job_entry.id, int(Topic.FIGURES), member, "post")
        shares[member] = (key, place, sealed)
    classes = job.workload.classes
    with suppress(InvalidError):  # Shares that spoil the sum give no figures at all.
        opened = {m: unseal(key, place, bytes, x) for m, (key, place, x) in shares.items()}
        pooled = secure_sum.total(opened, summary.length(len(classes)), job.privacy == "private")
        if encode(summary.figures(pooled, classes)) == stored:
            return
    detail = "the stored ones are not what the shares on the ledger add up to"
    verified.flag("altered", Reference("final figures", b"", round, ""), detail)

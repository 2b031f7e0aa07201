"""The confusion matrix that a site shows, against the masked shares on the ledger."""

from contextlib import suppress

import msgspec

from fedjury.node.audit.case import Case
from fedjury.node.audit.exhibits import Exhibits, Want
from fedjury.protocol import masking
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.masking import Figures, Topic
from fedjury.protocol.registry import Listing
from fedjury.protocol.sealing import Place, unseal
from fedjury.roles.classifier import summary


async def check_figures(case: Case, listing: Listing, job: Job, exhibits: Exhibits) -> None:
    """Only the sum can be checked. Whether a share is true, nobody but its site can tell."""
    stored, round = case.archive.figures(listing.id), listing.committed_rounds
    if stored is None:
        return
    shares = {}
    for member in masking.cohort(job):
        sealed = listing.posts.get((member, Topic.FIGURES))
        if sealed is None and case.running:
            return  # The daemon has finished the sum since the ledger was read.
        key = await exhibits.key(sealed, round, member) if sealed else None
        if not (sealed and key) or case.chain.unsealed:
            case.findings.skip(listing.id, None, f"the final figures, for want of {member}'s share")
            return
        place = Place(case.registry.domain, listing.id, int(Topic.FIGURES), member, "post")
        shares[member] = (key, place, sealed)
    classes = masking.class_names(job)
    with suppress(InvalidError):  # Shares that spoil the sum give no figures at all.
        opened = {m: unseal(key, place, bytes, x) for m, (key, place, x) in shares.items()}
        found = summary.summarise(masking.total(opened, summary.length(len(classes))), len(classes))
        if encode(Figures(classes, *msgspec.structs.astuple(found))) == stored:
            return
    detail = "the stored ones are not what the shares on the ledger add up to"
    exhibits.find("altered", Want("final figures", b"", round, ""), (case.holder,), detail)

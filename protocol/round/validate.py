"""The checks of a round's messages, its close and its record.

Witnesses call these before they endorse, and the auditor calls them afterwards, so the two cannot
disagree about what is valid. Unless it says otherwise, each raises InvalidError.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from fedjury.protocol.codec import encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Task
from fedjury.protocol.messages import (
    AUTHOR_ROLE,
    Absence,
    AssignedUpdate,
    Assignment,
    Close,
    Commitment,
    GroupSum,
    M,
    Message,
    Messages,
    Record,
    Report,
    SignedMessage,
    Update,
    commitment_to,
)
from fedjury.protocol.privacy import secure_sum
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.work import Inspection


def check_message(context: RoundContext, signed: SignedMessage[Message]) -> None:
    """The author must have signed it, for this round, in a role that it has."""
    if (signed.envelope.job, signed.envelope.round) != (context.job_entry.id, context.round):
        raise InvalidError("the message belongs to another job or round")
    message = signed.message
    role = message.duty if isinstance(message, Absence) else AUTHOR_ROLE[type(message)]
    if role not in context.job_entry.roles.get(signed.author, ()):
        raise InvalidError(f"{signed.author} does not have the {role} role in this job")
    author = context.registry.members[signed.author]
    if not context.job_entry.takes_part(signed.author, context.opened_at):
        raise InvalidError(f"{signed.author} has been removed or has withdrawn")
    if not author.signs_with(signed.signer, context.opened_at):
        raise InvalidError(f"the message is not signed by {signed.author}")


def screen_update(context: RoundContext, trainer: str, update: Update) -> Inspection | None:
    """Refuse an update on its message alone, or return None if its model is worth fetching.

    `roles.aggregator.inspect` then checks the model's tensors.
    """
    if update.base != context.start.base:
        return Inspection.refused("it was not trained from the last committed model")
    if update.cost != context.update_cost:
        return Inspection.refused("it misstates its cost in privacy")
    if update.examples == 0:
        return Inspection.refused("it was trained on no examples")
    group = context.group_of.get(trainer)
    if group and not (update.shares and update.shares.fit(group)):
        return Inspection.refused("it is not masked for its group")
    if update.model_bytes > (8 if group else 2) * context.job.model_bytes + 2**20:
        size = update.model_bytes
        return Inspection.refused(f"at {size} bytes it is far larger than the job's model")
    return None


def contributors(context: RoundContext, updates: Mapping[str, Update]) -> secure_sum.Dealt:
    """Return the shares of those masked updates that pass the screen. The others drop out."""
    return {
        trainer: update.shares
        for trainer, update in updates.items()
        if update.shares and not screen_update(context, trainer, update)
    }


def check_sum(claimed: GroupSum, found: GroupSum) -> None:
    if encode(claimed) != encode(found):
        raise InvalidError(f"it misreports the sum of {claimed.group}")


def check_inspection(assigned: AssignedUpdate, found: Inspection) -> None:
    """What the aggregator says of an update must be, bit for bit, what the checker found."""
    if encode(assigned.inspection) != encode(found):
        raise InvalidError(f"it misreports {assigned.trainer}'s update")


def check_assignment(
    context: RoundContext, assignment: Assignment, messages: Messages
) -> dict[str, Update]:
    """Return the assigned updates, by trainer."""
    updates = {
        assigned.trainer: _named(messages, assigned.message_id, assigned.trainer, Update)
        for assigned in assignment.updates
    }
    in_order = [trainer for trainer in context.trainers if trainer in updates]
    if [assigned.trainer for assigned in assignment.updates] != in_order:
        raise InvalidError("the updates are not one for each trainer, in member order")
    if context.job.is_retired:
        return updates
    commitments = counted(context)
    for assigned in assignment.updates:
        if commitment_to(messages[assigned.message_id]) != commitments.get(assigned.trainer):
            raise InvalidError(f"{assigned.trainer} did not commit to that update by the cut-off")
        if assigned.salt != updates[assigned.trainer].salt:
            raise InvalidError(f"it misreports the salt of {assigned.trainer}'s update")
    _check_groups(context, assignment, updates)
    return updates


def _check_groups(
    context: RoundContext, assignment: Assignment, updates: dict[str, Update]
) -> None:
    """Each sum is over all of its group that the cut-off names, and has the seeds that open it."""
    groups = [group for group in context.groups if updates.keys() & set(group.members)]
    if [claimed.group for claimed in assignment.sums] != [group.name for group in groups]:
        raise InvalidError("the sums are not one for each group that has updates, in order")
    for claimed, group in zip(assignment.sums, groups, strict=True):
        named = counted(context).keys() & set(group.members)
        if not named <= updates.keys():
            raise InvalidError(f"it leaves one of {group.name} out of its sum")
        dealt = contributors(context, {member: updates[member] for member in named})
        if not secure_sum.opens(group, dealt, claimed.seeds):
            raise InvalidError(f"its seeds do not open the sum of {group.name}")


def counted(context: RoundContext) -> dict[str, bytes]:
    """Return the commitments that the cut-off names. It must come before the close."""
    cutoff = context.cutoff
    closed = context.job_entry.quorum_certificates.get((context.round, "close"))
    if cutoff is None or (closed and closed.position < cutoff.position):
        raise InvalidError("it came before a majority of the trainers had made their entries")
    return cutoff.commitments


def check_close(context: RoundContext, close: Close, messages: Messages) -> dict[str, bytes]:
    """Return the report hash that each tester has committed to, unless it abstained."""
    check_assignment(context, close.assignment, messages)
    testers = context.testers(close.assignment)
    if not close.commitments.keys() <= set(testers):
        raise InvalidError("it names a tester who was not recruited")
    assignment = close.assignment.id
    committed = {}
    for tester in (t for t in testers if t in close.commitments):
        commitment = _named(messages, close.commitments[tester], tester, Commitment)
        if commitment.assignment != assignment:
            raise InvalidError(f"{tester}'s commitment is to other tasks")
        if commitment.report is not None:
            committed[tester] = commitment.report
    return committed


def check_report(
    context: RoundContext,
    signed: SignedMessage[Message],
    committed: bytes | None,
    tasks: Sequence[Task],
) -> Report:
    """It must be the one committed to, with a tally within bounds for each of its tasks."""
    report = signed.message
    if not isinstance(report, Report) or commitment_to(signed) != committed:
        raise InvalidError(f"{signed.author}'s report is not the one that it committed to")
    if report.costs != context.report_costs:
        raise InvalidError(f"{signed.author}'s report misstates its cost in privacy")
    ceilings = [metric.ceiling for metric in context.job.workload.metrics]
    classes = len(context.job.workload.classes)
    due = sum(task.is_for(signed.author) for task in tasks)
    in_bounds = len(report.tallies) == due and all(
        len(tally.sums) == len(ceilings)
        and len(tally.details.spreads) in (0, len(ceilings))
        and len(tally.details.classes) in (0, classes)
        and (
            report.costs  # Noise can take a sum past its bounds.
            or all(0 <= s <= c * tally.examples for s, c in zip(tally.sums, ceilings, strict=True))
        )
        for tally in report.tallies
    )
    if not in_bounds:
        raise InvalidError(f"{signed.author}'s report is out of bounds")
    return report


def check_authors(ids: Mapping[str, bytes], messages: Messages, kind: type[Message]) -> None:
    """Each id must be that of a message of this kind, by the member that it is listed under."""
    for author, message_id in ids.items():
        _named(messages, message_id, author, kind)


def check_last(context: RoundContext, last: bool) -> None:
    """A record must end the job exactly when the job's rules do."""
    if last != context.last:
        raise InvalidError(f"it ends the job {'before' if last else 'after'} the rules do")


def record_faults(
    record: Record, rebuilt: Record
) -> Iterator[tuple[Literal["global model", "verdict", "record"], str]]:
    """Each way in which a record differs from the one that the checker has built for itself."""
    if record.verdict != rebuilt.verdict:
        yield "verdict", "the reports give another verdict"
        return  # The weights and the model follow from the verdict.
    if record.model != rebuilt.model:
        given, claimed = rebuilt.model.hex()[:12], record.model.hex()[:12]
        yield "global model", f"the updates give {given}, not {claimed}"
    elif record.model_bytes != rebuilt.model_bytes:
        yield "record", "it misstates the model's size"
    for trainer in sorted({*record.sources, *rebuilt.sources}):
        if record.sources.get(trainer) != rebuilt.sources.get(trainer):
            yield "record", f"it misstates {trainer}'s update, data version or weight"
    if record.reports != rebuilt.reports:
        yield "record", "it names other reports than those that were judged"
    if (record.keepers, record.copies) != (rebuilt.keepers, rebuilt.copies):
        yield "record", "it names the wrong keepers"
    if record.seed != rebuilt.seed:
        yield "record", "it misstates the round's seed"


def _named(messages: Messages, message_id: bytes, author: str, kind: type[M]) -> M:
    signed = messages[message_id]
    if signed.author != author or not isinstance(signed.message, kind):
        raise InvalidError(f"what it names as {author}'s {kind.__name__.lower()} is not")
    return signed.message

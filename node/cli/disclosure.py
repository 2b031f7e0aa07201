"""What a job reads at this site, what leaves it and for whom, and what that costs, in words."""

from collections.abc import Iterator

from fedjury.node.config.settings import Policy
from fedjury.node.runtime.text import listed
from fedjury.node.store.account import Terms
from fedjury.protocol.job import Job
from fedjury.protocol.privacy.accounting import DELTA
from fedjury.protocol.privacy.budget import patients_needed
from fedjury.protocol.privacy.secure_sum import SMALLEST_COHORT, cohort, update_groups
from fedjury.protocol.work import DataChecked

MOST_SITES = 50
READ_AS_CLASSIFIER = ("regressor", "multilabel", "survival")


def disclosure(
    job: Job, member: str, policy: Policy, terms: Terms, size: DataChecked | None
) -> Iterator[str]:
    """A sentence or two on each line."""
    if not terms.uses_data:
        yield "The job reads none of this site's data."
        return
    yield from _what_is_read(job)
    yield "Examples stay at this site. What leaves it:"
    yield from (f"  - {line}" for line in _what_leaves(job, member, policy, terms.submits))
    yield "An auditor sees all that too, if a majority of the job's sites admit one."
    yield from _guarantee(job, policy, terms)
    trains = job.rounds and member in job.members("trainer")
    if size and size.parameters and job.privacy == "private" and trains:
        yield _enough(job, size)


def verdict(terms: Terms) -> str:
    """Empty if the policy allows the job."""
    if terms.refusal and terms.beyond_policy:
        return f"This site's operator has made an exception for it, although {terms.refusal}."
    return terms.refusal and f"The policy refuses it: {terms.refusal}."


def _what_is_read(job: Job) -> Iterator[str]:
    settings = job.workload.settings
    image, columns = settings.get("image"), settings.get("columns") or ()
    alike = "lookalikes" in settings or image or columns
    if job.workload.name == "segmenter" and "dimensions" in settings:
        yield "It reads every image and mask. A patient is one subfolder's, or else a single image."
        return
    named_alike = job.workload.name in READ_AS_CLASSIFIER and alike
    if job.workload.name != "classifier" and not named_alike:
        yield (
            f"This site's own code for {job.workload.name} decides what is read. A patient is all "
            "the examples to which it gives one `group`, or a single example if it gives none."
        )
        return
    if (label := settings.get("time") or settings.get("label")) or image or columns:
        inputs = f"these columns: {listed(map(str, columns), len(columns))}"
        inputs = f"the images named in the column {image}" if image and not columns else inputs
        if job.workload.statistics:
            yield f"It trains nothing, and only counts the column {label} and {inputs}."
        else:
            named = settings.get("labels") or [*filter(None, (label, settings.get("event")))]
            outcomes = f"column{'s' * (len(named) > 1)} {listed(map(str, named), len(named))}"
            yield f"The model predicts the {outcomes} from {inputs}."
    else:
        yield "It reads every image, text or array of the data, and its class."
    if (patient := settings.get("patient")) and isinstance(patient, str):
        yield f"A patient is all the examples with one value in the column {patient}."
    else:
        but = ", except that DICOM files go by their patient id" * (patient is not False)
        yield (
            f"It names no patient column, so each example counts as a patient{but}. "
            "A person who counts as several is protected less."
        )


def _what_leaves(job: Job, member: str, policy: Policy, submits: bool) -> Iterator[str]:
    sites = listed((p.member for p in job.roster if p.member != member), MOST_SITES) or "nobody"
    readers = dict.fromkeys((*job.members("witness"), *job.members("tester")))
    peers = listed((name for name in readers if name != member), MOST_SITES) or "nobody"
    private, least = job.privacy == "private", policy.min_patients
    exact = f"over at least {least} patients at a time"
    trains, tests = (member in job.members(role) for role in ("trainer", "tester"))
    if submits:
        how = ", with noise" * private
        yield f"To {sites}: the job's settings. What its file leaves open comes from the data{how}."
    if not (trains or tests):
        return
    if job.workload.statistics:
        how = "with noise" if private else f"if it has at least {least} patients"
        yield f"To {sites}: a histogram of each column, only within a sum over sites, {how}."
        common = "a noisy count shows to be common" if private else f"{least} of its patients share"
        yield f"To {sites}: the names of classes and categories that {common}."
        return
    if trains := trains and bool(job.rounds):
        group = next(group for group in update_groups(job) if member in group.members)
        yield {
            "private": f"To {peers}: its change to the model in each round, with noise.",
            "summed": f"To {peers}: its change to the model in each round, only within a sum "
            f"over at least {group.least} of {listed(group.members, MOST_SITES)}.",
            "open": f"To {peers}: its exact change to the model in each round.",
        }[job.privacy]
        yield f"To {sites}: the model that all the sites' changes make."
    if job.testing and tests:
        how = "with noise" if private else exact
        mix = " and how many are in each class" * bool(private and job.workload.classes)
        yield f"To {sites}: how well each round's models do on its patients{mix}, {how}."
    if job.privacy == "open" and trains:
        yield f"To {sites}: how well its own model does after each epoch, {exact}."
    counts = ["class counts"] * job.pools_class_counts
    pools = job.figures and job.workload.classes and len(cohort(job)) >= SMALLEST_COHORT
    counts += ["right and wrong answers by class"] * bool(pools)
    timed = job.figures and job.workload.survival
    counts += ["numbers of patients by time, event and predicted risk"] * timed
    if counts:
        how = "with noise" if private else "only within a sum over sites"
        yield f"To {sites}: its {' and its '.join(counts)}, {how}."
    size = "roughly how many patients and examples" if private else "how many examples"
    yield f"To {sites}: {size} it has, and when its data changes."


def _guarantee(job: Job, policy: Policy, terms: Terms) -> Iterator[str]:
    if terms.epsilon is None:
        yield (
            f"The job is {job.privacy}, so it gives patients no guarantee: the other sites may "
            "work out who they are. No later job can undo that."
        )
        return
    yield f"The noise hides each patient to ε = {terms.epsilon:.3g} at δ = {DELTA:g}."
    if balance := terms.balance:
        yield (
            f"With this job, the site has used ε = {balance.epsilon:.3g} of its budget of "
            f"{policy.epsilon:g}."
        )
        if not balance.guaranteed:
            yield "But a job that is not private uses the same data, so no guarantee remains."


def _enough(job: Job, size: DataChecked) -> str:
    needed = patients_needed(job.privacy_cost, size.parameters)
    if size.patients >= needed:
        return f"Its {size.patients:,} training patients are enough for that noise."
    return (
        f"Its {size.patients:,} training patients are few for that noise, which needs about "
        f"{needed:,}. They are just as safe, but will teach the model little; a smaller model or "
        "a larger ε would help."
    )

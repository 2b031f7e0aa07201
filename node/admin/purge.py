"""Removing a job's models and updates from a home. Its messages, verdicts and ledger stay."""

import asyncio

from msgspec.structs import replace

from fedjury.node.admin.commands import Purge, PurgeJob
from fedjury.node.admin.job_selection import jobs_of, matching, short
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.driver.departure import has_withdrawn
from fedjury.node.driver.job import JobDriver
from fedjury.node.driver.node import Node
from fedjury.node.runtime.text import listed
from fedjury.protocol.errors import FedjuryError


async def purge(node: Node, request: PurgeJob) -> Purge:
    """Raises FedjuryError, and has then removed nothing."""
    driver = _choose(node, request.selector)
    job, keeper = driver.job_entry.id, driver.keeper
    with keeper.purging():
        duties = await node.clock.offload(keeper.duties)
        others = set(driver.job_entry.witnesses) - {node.name} if duties else ()
        await asyncio.gather(*map(node.peers.await_link, others))
        failed: dict[str, str] = {}
        abandoned = [duty for duty in duties if not await keeper.hand_on(duty, failed)]
        if abandoned and not request.force:
            raise FedjuryError(
                f"{len(abandoned)} of the {len(duties)} updates that this site keeps for the "
                f"others cannot be handed on ({listed(failed.values(), 3) or 'no other witness'}); "
                "try again later, or keep them with `fedjury collect`, and then add --force"
            )
        in_use = await node.clock.offload(_undeploy, node, driver, request.deployed)
        models = {model for model, _, _ in node.store.holdings(job)}
        is_quiet = all(x is driver or _lists_its_files(node, x) for x in node.jobs.values())
        files, size = await node.clock.offload(node.retention.purge, job, in_use, is_quiet)
        await node.clock.offload(node.store.flush)
    node.changed.notify()
    kept = dict.fromkeys(in_use, "the model in use needs it")
    for model in models - in_use:
        if users := {short(other) for other, _, _ in node.store.uses(model)}:
            kept[model] = f"job {listed(sorted(users))} has it too"
    return Purge(
        job=job,
        files=files,
        size=size,
        handed_on=len(duties) - len(abandoned),
        abandoned=len(abandoned),
        in_use=bool(in_use),
        kept={model.hex(): why for model, why in sorted(kept.items())},
    )


def _is_idle(node: Node, driver: JobDriver) -> bool:
    if has_withdrawn(node.name, node.registry, node.store, driver.job_entry):
        return True
    concludes = node.works and driver.job_entry.state == "finished" and not driver.concluded
    return driver.is_over and not concludes


def _lists_its_files(node: Node, driver: JobDriver) -> bool:
    """A job that is at work has files that await their rows, and a lost store had them all."""
    job_entry = driver.job_entry
    has_none = driver.keeper.purged or not job_entry.committed_rounds
    return _is_idle(node, driver) and (has_none or bool(node.store.held(job_entry.id, 0, "global")))


def _choose(node: Node, selector: str) -> JobDriver:
    own = [entry for entry in jobs_of(node.registry, node.name) if entry.id in node.jobs]
    found = matching(own, node.store.job, selector) if selector else []
    if not found:
        raise FedjuryError(f"this site has no job {selector!r}; `fedjury status` lists its jobs")
    if len(found) > 1:
        ids = listed(short(entry.id) for entry in found)
        raise FedjuryError(f"{len(found)} jobs are named {selector!r}; give one id: {ids}")
    driver = node.jobs[found[0].id]
    if has_withdrawn(node.name, node.registry, node.store, driver.job_entry):
        return driver
    if not driver.job_entry.has_ended:
        raise FedjuryError(f"job {short(found[0].id)} has not ended; withdraw, or let it finish")
    if node.works and not (_is_idle(node, driver) or driver.halted):
        raise FedjuryError(
            f"the daemon is still at work on job {short(found[0].id)}; wait, or stop the daemon"
        )
    return driver


def _undeploy(node: Node, driver: JobDriver, even_in_use: bool) -> set[bytes]:
    """Return the models that must stay. No rollback may lead to one that has gone."""
    deployments = Deployments(node.store)
    deployment = deployments.of(driver.job_entry.id)
    if not (deployment and driver.job and deployment.state == "deployed"):
        return set()
    if deployment == deployments.current(deployment.name) and not even_in_use:
        return {deployment.model, driver.job.model}  # The start has the frozen tensors.
    deployments.save(replace(deployment, state="rolled back", reason="purged"))
    return set()

"""Collecting a bundle. It is an audit that keeps all that proves true."""

from contextlib import closing
from pathlib import Path

from fedjury.contracts.wire import Transport
from fedjury.node.audit.access import Auditor, AuditPass, auditor_file
from fedjury.node.audit.bundle import Bundle, is_bundle, new_bundle
from fedjury.node.audit.chain import check_ledger, read_ledger
from fedjury.node.audit.findings import Findings
from fedjury.node.audit.jobs import Audit, Progress, audit_job, audit_result
from fedjury.node.audit.peer_client import DirectLinks, PeerClient, open_links
from fedjury.node.audit.session import BUNDLE, AuditSession, Options, open_scratch, open_session
from fedjury.node.audit.untrusted_store import UntrustedStore
from fedjury.node.config.home import load
from fedjury.node.runtime.clock import Clock
from fedjury.node.transport.ledger_relay import LedgerRelay
from fedjury.protocol.errors import FedjuryError
from fedjury.roles import plugins


async def collect_as_member(
    folder: Path, out: Path, options: Options, selector: str = "", progress: Progress = len
) -> Audit:
    """The bundle is written even if evidence is lacking. Raises FedjuryError."""
    if is_bundle(folder):
        raise FedjuryError(f"{folder} is a bundle already; copy the folder")
    if auditor_file(folder).exists():
        raise FedjuryError("an auditor needs the --pass that `fedjury grant` printed; give it")
    with new_bundle(out) as bundle:
        async with open_session(folder, options, bundle) as session:
            job = await audit_job(session, session.latest(selector), [], progress)
        bundle.finish(session.registry.domain, job.id)
    return audit_result(session, [job])


async def collect_as_auditor(
    folder: Path,
    out: Path,
    options: Options,
    audit_pass: AuditPass,
    proxy: str = "",
    progress: Progress = len,
) -> Audit:
    """The bundle is written even if evidence is lacking. Raises FedjuryError."""
    if not auditor_file(folder).exists():
        raise FedjuryError(f"{folder} has no auditor's keys; give the one of `fedjury auditor`")
    plugins.load_rules(options.rules)
    identity, findings = load(auditor_file(folder), Auditor).identity, Findings()
    with new_bundle(out) as bundle:
        async with open_links(identity, folder, proxy) as links:
            progress("reading the ledger")
            await _mirror_ledger(bundle, links, audit_pass, options.ledger)
            mirror = bundle.files.mirror
            moves = bundle.moves = audit_pass.moves
            chain = await check_ledger(
                mirror, audit_pass.domain, BUNDLE, findings, options.ledger, moves
            )
            job_entry = chain.registry.jobs.get(audit_pass.job)
            granted = [grant.certificate for grant in job_entry.grants] if job_entry else []
            if not (job_entry and identity.certificate in granted):
                raise FedjuryError(
                    "a majority of the job's sites have not granted this auditor that job, or one "
                    "has withdrawn the grant; ask them to run `fedjury grant`"
                )
            links.profiles = chain.registry.profiles()
            staging = bundle.files.folder
            with closing(UntrustedStore(staging)) as untrusted, open_scratch(staging) as scratch:
                session = AuditSession(chain, untrusted, findings, scratch, [job_entry])
                session.peer_client = PeerClient(links.ask, identity.exchange)
                session.bundle = bundle
                job = await audit_job(session, job_entry, [], progress)
        bundle.finish(audit_pass.domain, job.id)
    return audit_result(session, [job])


async def _mirror_ledger(
    bundle: Bundle, links: DirectLinks, audit_pass: AuditPass, url: str
) -> None:
    transport: Transport | str = url
    if not url:
        if (host := audit_pass.host) is None:
            raise FedjuryError(
                "this federation's ledger is an external one; give its URL in --ledger"
            )
        links.profiles = {host.name: host.profile}
        peers = await links.reach(host.name)
        if not peers.is_linked(host.name):
            raise FedjuryError(
                f"cannot reach {host.name} ({peers.reasons.get(host.name, 'no answer')}); "
                "check that its daemon runs and that most of the sites have run `fedjury grant`"
            )
        transport = LedgerRelay(peers, Clock(), host.name).ask
    await read_ledger(bundle.files.mirror, audit_pass.domain, transport, audit_pass.moves)

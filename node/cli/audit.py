"""`fedjury audit`, `collect` and `block`."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.audit import jobs
from fedjury.node.audit.access import AuditPass, from_token
from fedjury.node.audit.chain import block_hash
from fedjury.node.audit.collect import collect_as_auditor, collect_as_member
from fedjury.node.audit.jobs import Audit
from fedjury.node.cli import evidence
from fedjury.node.cli.audit_output import show_audit
from fedjury.node.cli.evidence import BlockHash, Evidence, LedgerUrl, Offline, Rules
from fedjury.node.cli.options import Folder, JobSelector, job_option
from fedjury.node.cli.output import AsJson, answer, say, show_json
from fedjury.node.cli.progress import progress_line, run_to_end


def audit(
    folder: Evidence,
    job: Annotated[str, job_option("A job's name or id. [default: all]")] = "",
    offline: Offline = False,
    block: BlockHash = "",
    ledger: LedgerUrl = "",
    skip_data: Annotated[
        bool, typer.Option("--skip-data", help="Do not read this site's own examples.")
    ] = False,
    rules: Rules = None,
    as_json: AsJson = False,
) -> None:
    options = evidence.options(offline, block, ledger, rules=rules, workloads=None)
    with progress_line() as progress:
        result = run_to_end(jobs.audit(folder, options, job, not skip_data, progress))
    _report(result, as_json)


def collect(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A node's home, or an auditor's folder.")
    ],
    out: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A new folder for the evidence.")],
    audit_pass: Annotated[
        str, typer.Option("--pass", metavar="PASS", help="For an auditor: from `fedjury grant`.")
    ] = "",
    job: JobSelector = "",
    offline: Offline = False,
    ledger: LedgerUrl = "",
    proxy: Annotated[str, typer.Option(metavar="URL", help="For an auditor: an HTTP proxy.")] = "",
    rules: Rules = None,
    as_json: AsJson = False,
) -> None:
    options = evidence.options(offline, "", ledger, rules=rules, workloads=None)
    if audit_pass and (job or offline):
        raise typer.BadParameter(
            "a pass names its job and needs the network; omit --job and --offline"
        )
    with progress_line() as progress:
        if audit_pass:
            granted = from_token(AuditPass, audit_pass)
            result = run_to_end(collect_as_auditor(folder, out, options, granted, proxy, progress))
        else:
            result = run_to_end(collect_as_member(folder, out, options, job, progress))
    say(f"Wrote {out}. It holds the job's keys and updates, so keep it private.", stderr=as_json)
    _report(result, as_json)


def block(
    folder: Folder,
    number: Annotated[int | None, typer.Argument(min=1, help="[default: the last]")] = None,
    past: Annotated[
        int | None,
        typer.Option(metavar="N", help="Of a ledger that the federation has left; 1 is its first."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    number, name = block_hash(folder, number, past)
    answer(as_json, {"block": number, "hash": name}, name.hex())


def _report(result: Audit, as_json: bool) -> None:
    (show_json if as_json else show_audit)(result)
    raise typer.Exit(result.exit_code)

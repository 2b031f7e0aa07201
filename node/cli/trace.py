"""`fedjury trace`."""

import shlex
from typing import Annotated

import typer

from fedjury.node.audit import trace as tracing
from fedjury.node.cli import evidence
from fedjury.node.cli.audit_output import short, show_trace
from fedjury.node.cli.evidence import BlockHash, Evidence, LedgerUrl, Offline, Rules, Workloads
from fedjury.node.cli.options import job_option
from fedjury.node.cli.output import AsJson, show_json
from fedjury.node.cli.progress import run_to_end


def trace(
    folder: Evidence,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An exported or stored file, or the start of a hash. [default: the latest model]",
            show_default=False,
        ),
    ] = "",
    member: Annotated[
        str, typer.Option(metavar="NAME", help="Show its registry list and the evidence on it.")
    ] = "",
    job: Annotated[str, job_option("Look only in the job of this name or id.")] = "",
    offline: Offline = False,
    block: BlockHash = "",
    ledger: LedgerUrl = "",
    rules: Rules = None,
    workloads: Workloads = None,
    as_json: AsJson = False,
) -> None:
    options = evidence.options(offline, block, ledger, rules, workloads)
    result = run_to_end(tracing.trace(folder, options, model, job, member))
    if as_json:
        show_json(result)
    else:
        words = [str(folder), short(result.model), "--job", short(result.job)]
        words += ["--block", block] * bool(block) + ["--offline"] * offline
        words += [word for source in rules or () for word in ("--rules", source)]
        words += ["--ledger", "URL"] * bool(ledger)  # The URL itself may hold a password.
        show_trace(result, f"fedjury trace {shlex.join(words)}")
    raise typer.Exit(result.exit_code)

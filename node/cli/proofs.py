"""`fedjury prove`, `verify` and `changes`: what was in a data version, and what has changed."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.audit import data
from fedjury.node.audit.findings import EXIT_ALTERED
from fedjury.node.audit.session import Options
from fedjury.node.cli import evidence
from fedjury.node.cli.audit_output import short, spans, version
from fedjury.node.cli.evidence import BlockHash, Evidence, LedgerUrl, Offline, Workloads
from fedjury.node.cli.options import Folder, JobSelector
from fedjury.node.cli.output import AsJson, answer, say, show_json
from fedjury.node.cli.progress import run_to_end
from fedjury.node.config.home import load, save
from fedjury.protocol.errors import FedjuryError

MAX_PROOF_BYTES = 2**20

Examples = Annotated[
    Path,
    typer.Argument(
        metavar="EXAMPLE", help="Data in the site's own format, with only the examples in question."
    ),
]


def prove(
    folder: Folder,
    examples: Examples,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="A new file to write.")],
    round: Annotated[
        int | None, typer.Option(min=1, help="[default: the last whose data had the examples]")
    ] = None,
    job: JobSelector = "",
    ledger: LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    if out.exists():
        raise FedjuryError(f"{out} exists; choose another name")
    proof = run_to_end(data.prove(folder, Options(ledger=ledger), job, examples, round))
    save(out, proof)
    line = f"Wrote {out}, for round {proof.round}. Send it with {examples} to whoever verifies."
    count = len(proof.examples)
    document = {"file": str(out), "job": proof.job, "round": proof.round, "examples": count}
    answer(as_json, document, line)


def verify(
    folder: Evidence,
    proof: Annotated[Path, typer.Argument(metavar="PROOF", help="From `fedjury prove`.")],
    examples: Examples,
    offline: Offline = False,
    block: BlockHash = "",
    ledger: LedgerUrl = "",
    workloads: Workloads = None,
    as_json: AsJson = False,
) -> None:
    if proof.stat().st_size > MAX_PROOF_BYTES:
        raise FedjuryError(f"{proof} is too large for a proof; give the proof before the example")
    options = evidence.options(offline, block, ledger, rules=None, workloads=workloads)
    result = run_to_end(data.verify(folder, options, load(proof, data.ExampleProof), examples))
    if as_json:
        show_json(result)
    else:
        say(f"{result.member}'s data in round {result.round} of job {short(result.job)}:")
        say(f"    {version(result.version)}; the update had the weight {result.weight}")
        for where in result.proved:
            say(f"It held {where}")
        for where in result.unproved:
            say(f"NOT PROVED: {where}")
    raise typer.Exit(EXIT_ALTERED if result.unproved else 0)


def changes(
    folder: Folder, job: JobSelector = "", ledger: LedgerUrl = "", as_json: AsJson = False
) -> None:
    comparisons = run_to_end(data.changes(folder, Options(ledger=ledger), job))
    if as_json:
        show_json({"changed": comparisons[-1].changed, "versions": comparisons})
        return
    for found in comparisons:
        say(f"Round {spans(found.rounds)}: {version(found.version)}")
        say(
            f"    changed: {found.new} new, {found.gone} gone" if found.changed else "    unchanged"
        )

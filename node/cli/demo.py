"""`fedjury demo`."""

import secrets
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from fedjury.node.admin.draft import DEFAULT_EPSILON
from fedjury.node.cli.options import check_unused
from fedjury.node.cli.output import AsJson, show_json
from fedjury.node.cli.progress import progress_line, run_to_end
from fedjury.node.demo.plan import Plan
from fedjury.node.runtime.memory import importing
from fedjury.protocol.job import Privacy
from fedjury.protocol.privacy.accounting import MAX_EPSILON, MIN_EPSILON

# typer 0.18 takes its choices from an enum, and not from a Literal.
Mode = StrEnum("Mode", get_args(Privacy))  # type: ignore[misc]


def demo(
    nodes: Annotated[int, typer.Option(min=2, max=20, help="How many sites.")] = 5,
    rounds: Annotated[int, typer.Option(min=1, max=10_000, help="How many rounds train.")] = 8,
    liars: Annotated[
        int | None, typer.Option(min=0, help="Testers that add noise. [default: 1]")
    ] = None,
    poisoners: Annotated[
        int | None, typer.Option(min=0, help="Trainers that flip labels. [default: 1]")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="Class folders, a table or an .npz to partition. [default: digits]"),
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="A table's label.")] = None,
    patient: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keeps each patient's rows together.")
    ] = None,
    privacy: Annotated[Mode, typer.Option(help="What the sites send each other.")] = Mode[
        "private"
    ],
    epsilon: Annotated[
        float | None,
        typer.Option(
            min=MIN_EPSILON,
            max=MAX_EPSILON,
            help=f"A private job's ε. [default: {DEFAULT_EPSILON:g}]",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32, help="Fixes all but the privacy noise.")
    ] = 0,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the sites' homes. [default: temporary]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    usual = int(nodes >= 3)  # Two sites cannot score each other.
    plan = Plan(
        nodes,
        rounds,
        usual if liars is None else liars,
        usual if poisoners is None else poisoners,
        seed,
        (out or Path(tempfile.gettempdir(), f"fedjury-demo-{secrets.token_hex(6)}")).absolute(),
        data and data.absolute(),
        label,
        patient,
        cast(Privacy, privacy.value),
        epsilon,
    )
    plan.check()
    check_unused(plan.out)
    plan.out.mkdir(mode=0o700, parents=True, exist_ok=True)
    with progress_line() as progress:
        progress("starting")
        # After the checks and the first line of progress: the daemon is slow to import.
        with importing():
            from fedjury.node.cli import demo_output
            from fedjury.node.demo.federation import run_demo

        interrupted = "Interrupted; every daemon has been stopped."
        outcome = run_to_end(run_demo(plan, progress), interrupted)
    if as_json:
        show_json(demo_output.as_document(plan, outcome))
    else:
        demo_output.show(plan, outcome)

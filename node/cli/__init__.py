"""The `fedjury` command. Only the module of the command that is given is imported."""

import atexit
import gc
import importlib
import io
import sys

import typer

from fedjury.node.cli.output import say
from fedjury.protocol.errors import FedjuryError

# Each command's module and help. The command is the function of its name in that module.
COMMANDS: dict[str, tuple[str, str]] = {
    "demo": ("demo", "Run a federation of real daemons on this machine, some of them attackers."),
    "init": ("init", "Found a federation, with this site as its first member."),
    "invite": ("invite", "Print a token that lets one site join, once."),
    "join": ("join", "Join a federation by invitation. If it breaks off, run it again."),
    "members": (
        "members",
        "List the members and the open motions; vote; replace this site's keys.",
    ),
    "run": ("run", "Run this site's daemon until it is stopped."),
    "status": ("status", "Say what this site is doing, what it waits for, and from whom."),
    "submit": ("submit", "Propose a job. It starts when every site in it has approved."),
    "approve": ("approve", "Show a proposed job, and consent to exactly that one."),
    "cancel": (
        "cancel",
        "Stop a job: at once if this site submitted it, otherwise by a majority of its sites.",
    ),
    "check": (
        "check",
        "Read this site's data for a job and train one step, with nobody else involved.",
    ),
    "export": (
        "models",
        "Write the deployed model as safetensors, with its classes, pre-processing and origin.",
    ),
    "predict": ("models", "Give the deployed model's answer for each image or row, as a table."),
    "deploy": (
        "models",
        "Show which model this site uses and how good it is, change it, or roll it back.",
    ),
    "monitor": (
        "monitor",
        "Test the deployed model on new data, and ask for retraining if it has got worse.",
    ),
    "audit": (
        "audit",
        "Check every signature and hash, and recompute every verdict and global model.\n\n"
        "Exits with 3 if anything is altered or false, and otherwise with 4 if anything is "
        "missing.",
    ),
    "trace": (
        "trace",
        "Show which updates and data made a model, who tested them and who was held out.",
    ),
    "auditor": (
        "grant",
        "Make an outside auditor's keys, and print the request to send to a job's sites.",
    ),
    "grant": (
        "grant",
        "Vote to give an outside auditor one job's keys, updates and reports. A majority decides.",
    ),
    "collect": (
        "audit",
        "Gather one job's evidence, keys included, into a bundle that can be audited anywhere.",
    ),
    "block": (
        "audit",
        "Print a block's hash from this site's ledger, for an auditor to check a bundle against.",
    ),
    "prove": (
        "proofs",
        "Prove that an example was in this site's data for a round, revealing no other.",
    ),
    "verify": (
        "proofs",
        "Check a site's proof that an example was in its data. Exits with 3 if it does not hold.",
    ),
    "changes": (
        "proofs",
        "Show whether this site's data has changed since each version that a job used.",
    ),
    "score": (
        "score",
        "Judge evaluation reports from any system: who lies, and which updates do harm.",
    ),
    "simulate": (
        "simulate",
        "Run a scenario on in-process nodes, and compare the verdicts with what it planted.",
    ),
    "replay": ("simulate", "Judge a simulation's reports again by other rules, without training."),
    "besu": ("besu", "Write the files for a Besu QBFT network, a ledger with no single host."),
    "report": ("report", "Write a job's dashboard as one HTML file that needs nothing else."),
}


def main() -> None:
    atexit.register(gc.freeze)  # Else Python's last collections take an eighth of a short command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def fedjury() -> None:
        """Federated learning for organisations that need not trust each other."""

    asked = next((word for word in sys.argv[1:] if word in COMMANDS), None)
    # Typer takes long to build a command, so it gets them all only to list them.
    for name in COMMANDS.keys() & sys.argv[1:2] or COMMANDS:
        module, summary = COMMANDS[name]
        source = importlib.import_module(f"{__name__}.{module}") if name == asked else None
        app.command(name, help=summary)(getattr(source, name) if source else lambda: None)
    try:
        app(prog_name="fedjury")
    except FedjuryError as error:
        say(f"fedjury: {error}", stderr=True)
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say(f"fedjury: {place}{error.strerror or error}", stderr=True)
        sys.exit(1)

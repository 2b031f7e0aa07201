"""The `fedjury` command. Only the module of the command that is given is imported."""

import atexit
import gc
import importlib
import io
import sys
from functools import partial

import typer

from fedjury.node.cli.output import say
from fedjury.node.runtime.memory import importing
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.progress import send_to

COMMANDS = {
    "demo": "Run a federation of real daemons on this machine, some of them attackers.",
    "init": "Found a federation, with this site as its first member.",
    "invite": "Print a token that lets one site join, once.",
    "join": "Join a federation by invitation. If it breaks off, run it again.",
    "members": "List the members and the open motions; vote; replace this site's keys.",
    "run": "Run this site's daemon until it is stopped.",
    "status": "Say what this site is doing, what it waits for, and from whom.",
    "jobs": "Compare this site's jobs: what each changed, and its figures.",
    "submit": "Propose a job. It starts when every site in it has approved.",
    "approve": "Show a proposed job, and consent to exactly that one.",
    "cancel": "Stop a job: at once if this site submitted it, else by a majority of its sites.",
    "withdraw": "Withdraw from a job, or withdraw an invitation or a grant: at once, and alone.",
    "leave": "Leave the federation and all its jobs: at once, alone, and for good.",
    "move": "Agree to move the federation to a new host, an external ledger or a new registry.",
    "draft": "Write a job's file with a dictionary drafted from this site's data.",
    "check": "Read this site's data for a job and train one step, with nobody else involved.",
    "stats": "Pool the sites' statistics before training, and see this site beside the pool.",
    "privacy": "Show how much of this site's privacy budget is spent, on what, and what is left.",
    "doctor": "Check this site's files, ports, proxy, peers, ledger, clock, disk and device.\n\n"
    "Exits with 3 if a check fails.",
    "backup": "Write a home to one file, while its daemon runs.",
    "restore": "Make a home from a backup.",
    "purge": "Remove a job's models and updates from this home, after handing on what it keeps.",
    "export": "Write the deployed model as safetensors, with classes, pre-processing and origin.",
    "predict": "Give the deployed model's answer for each image or row, as a table.",
    "deploy": "Show which model this site uses and how good it is, change it, or roll it back.",
    "compare": "Compare the shared model, an adapted copy and one trained on this site alone.",
    "evaluate": "Give a model's sensitivity, specificity and AUC on this site's patients.",
    "monitor": "Test the deployed model on new data, and ask for retraining if it has got worse.",
    "audit": "Check every signature and hash, and recompute every verdict and global model.\n\n"
    "Exits with 3 if anything is altered or false, and otherwise with 4 if anything is missing.",
    "trace": "Show which updates and data made a model, who tested them and who was held out.",
    "auditor": "Make an outside auditor's keys, and print the request to send to a job's sites.",
    "grant": "Vote to let an outside auditor read one job's evidence. A majority decides.",
    "collect": "Gather a job's evidence, keys included, into a bundle to be audited anywhere.",
    "block": "Print the hash of one of this site's blocks, to check a bundle against.",
    "prove": "Prove that an example was in this site's data for a round, revealing no other.",
    "verify": "Check a site's proof that an example was in its data. Exits with 3 if it fails.",
    "changes": "Show whether this site's data has changed since each version that a job used.",
    "score": "Judge evaluation reports from any system: who lies, and which updates do harm.",
    "simulate": "Run a scenario on in-process nodes, and compare the verdicts with its attacks.",
    "replay": "Judge a simulation's reports again by other rules, without training.",
    "besu": "Write the files for a Besu QBFT network, a ledger with no single host.",
    "report": "Write a job's dashboard as one HTML file that needs nothing else.",
}
# A command is the function of its name, in the module of its name or else in one of these.
SHARED_MODULES = {
    "new_home": ("init", "join"),
    "models": ("export", "predict", "deploy"),
    "evaluate": ("compare",),
    "audit": ("collect", "block"),
    "grant": ("auditor",),
    "withdraw": ("leave",),
    "backup": ("restore",),
    "proofs": ("prove", "verify", "changes"),
    "simulate": ("replay",),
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
        module = next((m for m, names in SHARED_MODULES.items() if name in names), name)
        with importing():
            source = importlib.import_module(f"{__name__}.{module}") if name == asked else None
        app.command(name, help=COMMANDS[name])(getattr(source, name) if source else lambda: None)
    if asked != "run":  # A daemon has its log.
        send_to(partial(say, stderr=True))
    try:
        app(prog_name="fedjury")
    except FedjuryError as error:
        say(f"fedjury: {error}", stderr=True)
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say(f"fedjury: {place}{error.strerror or error}", stderr=True)
        sys.exit(1)

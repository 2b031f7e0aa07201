"""The `fedjury` command. Each command imports what is heavy only when it runs."""

import atexit
import gc
import importlib
import io
import sys

import typer

from fedjury.node.cli.output import say
from fedjury.protocol.errors import FedjuryError

# Each command is the function of its name, in the module beside this one.
COMMANDS: dict[str, str] = {
    "demo": "demo",
    "init": "init",
    "invite": "invite",
    "join": "join",
    "members": "members",
    "run": "run",
    "status": "status",
    "submit": "submit",
    "approve": "approve",
    "cancel": "cancel",
    "check": "check",
    "export": "models",
    "predict": "models",
    "deploy": "models",
    "monitor": "monitor",
    "audit": "audit",
    "trace": "trace",
    "auditor": "grant",
    "grant": "grant",
    "collect": "audit",
    "block": "audit",
    "prove": "proofs",
    "verify": "proofs",
    "changes": "proofs",
    "score": "score",
    "simulate": "simulate",
    "replay": "simulate",
    "besu": "besu",
    "report": "report",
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

    # Typer takes long to build a command, so it gets only the one that is asked for.
    for name in COMMANDS.keys() & sys.argv[1:2] or COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"{__name__}.{COMMANDS[name]}"), name))
    try:
        app(prog_name="fedjury")
    except FedjuryError as error:
        say(f"fedjury: {error}", stderr=True)
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say(f"fedjury: {place}{error.strerror or error}", stderr=True)
        sys.exit(1)

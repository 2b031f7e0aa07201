"""`fedjury besu`."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.contracts.besu import write_network
from fedjury.node.cli.output import AsJson, say, show_json


def besu(
    out: Annotated[Path, typer.Argument(help="A new folder for the files.")],
    validators: Annotated[list[str], typer.Argument(help="Each validator's HOST or HOST:PORT.")],
    block_seconds: Annotated[int, typer.Option(help="Seconds between blocks.")] = 2,
    as_json: AsJson = False,
) -> None:
    folders = write_network(out, validators, block_seconds)
    tolerated = (len(folders) - 1) // 3
    if as_json:
        show_json({"folders": [str(folder) for folder in folders], "tolerates": tolerated})
        return
    for folder, validator in zip(folders, validators, strict=True):
        say(f"{folder}  for {validator}")
    say("Each folder holds a private key: move it to its machine, and keep no copy.")
    say("There, run `besu --config-file=config.toml` inside it.")
    if tolerated:
        say(f"The network survives the loss of {tolerated} of its {len(folders)} validators.")
    else:
        say("The network stops if any validator does; four would survive the loss of one.")

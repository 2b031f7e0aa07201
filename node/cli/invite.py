"""`fedjury invite`."""

from typing import Annotated

import typer

from fedjury.node.admin.commands import MakeInvitation
from fedjury.node.admin.motions import ballot, format_time, invitation_for, invitation_id
from fedjury.node.admin.tokens import Invitation
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.config.home import Home
from fedjury.node.config.identity import Identity
from fedjury.node.dispatch import ask
from fedjury.node.store.history import open_records


def invite(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The name that the newcomer must take.")] = "",
    hours: Annotated[float, typer.Option(help="How long the invitation lasts.")] = 72,
    as_json: AsJson = False,
) -> None:
    token = ask(folder, MakeInvitation(name, hours), str)
    invitee = Identity.from_seed(Invitation.from_token(token).seed)
    with open_records(Home(folder)) as (_, registry):
        motion = invitation_for(registry, invitee.signer.address)
        vote = ballot(registry, motion)
    if as_json:
        show_json({"token": token, "expires": format_time(motion.expires), "motion": vote})
        return
    say(token)
    say(f"Send it privately: it admits one site, until {format_time(motion.expires)}.", stderr=True)
    say("There, run: fedjury join DIR TOKEN --data PATH [--address HOST]", stderr=True)
    undo = f"fedjury withdraw DIR --invitation {invitation_id(motion.address)}"
    say(f"If it goes astray: {undo}", stderr=True)
    if not vote.carried:
        say(vote.outcome(), stderr=True)

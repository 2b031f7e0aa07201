"""`fedjury members`."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.admin import commands
from fedjury.node.admin.member_list import own_card, read_members
from fedjury.node.admin.motions import Ballot
from fedjury.node.admin.tokens import Card
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, answer, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.dispatch import ask
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Remove


def members(
    folder: Folder,
    vote: Annotated[str, typer.Option(metavar="ID", help="Vote for an open motion.")] = "",
    remove: Annotated[str, typer.Option(metavar="NAME", help="Vote to remove a member.")] = "",
    new_keys: Annotated[bool, typer.Option("--new-keys", help="Replace this site's keys.")] = False,
    card: Annotated[
        bool, typer.Option("--card", help="Print this site's card, for another's --meet.")
    ] = False,
    meet: Annotated[
        str, typer.Option(metavar="CARD", help="Recover the ledger through that card's member.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    if sum(map(bool, (vote, remove, new_keys, card, meet))) > 1:
        raise FedjuryError("give one of --vote, --remove, --new-keys, --card and --meet at a time")
    if vote or remove:
        request = commands.SupportMotion(vote) if vote else commands.CastVote(Remove(remove))
        ballot = ask(folder, request, Ballot)
        answer(as_json, ballot, ballot.outcome())
    elif new_keys:
        account = ask(folder, commands.ReplaceKeys(), bytes)
        line = f"This site's keys are replaced. Back up {folder / 'keys'} again."
        answer(as_json, {"account": account}, line)
    elif card:
        token = own_card(folder).token()
        answer(as_json, {"card": token}, token)
    elif meet:
        entries = meet_member(folder, Card.from_token(meet))
        answer(as_json, {"entries": entries}, f"This site has the ledger's {entries} entries.")
    else:
        _list(folder, as_json)


def meet_member(folder: Path, card: Card) -> int:
    """The member may bring news of a move, on which the daemon restarts. Raises FedjuryError."""
    while True:
        known = Home(folder).membership().moves
        try:
            return ask(folder, commands.MeetMember(card), int)
        except FedjuryError:
            if Home(folder).membership().moves == known:
                raise


def _list(folder: Path, as_json: bool) -> None:
    member_list = read_members(folder)
    if as_json:
        show_json(member_list)
        return
    show_table(
        "Members" if member_list.running else "Members, as the stopped daemon last saw them",
        ("name", "state", "address", "certificate"),
        (
            (
                member.name,
                member.state + ", hosts the ledger" * member.hosts_ledger,
                " ".join(member.endpoints) or "dials out",
                member.certificate[:16],
            )
            for member in member_list.members
        ),
    )
    for invitation in member_list.invitations:
        whom = f"An invitation for {invitation.name or 'any name'}"
        say(f"{whom} is open until {invitation.expires}. Its id is {invitation.id}.")
    for ballot in member_list.motions:
        say(f"{ballot.outcome()} (in favour: {', '.join(ballot.voters)})")

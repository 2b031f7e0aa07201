"""`fedjury withdraw` and `leave`."""

from typing import Annotated

import typer

from fedjury.node.admin import commands
from fedjury.node.admin.commands import Departed
from fedjury.node.admin.job_selection import short
from fedjury.node.admin.motions import invitation_id
from fedjury.node.admin.tokens import Invitation
from fedjury.node.cli.options import Folder, job_option
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.identity import Identity
from fedjury.node.dispatch import ask
from fedjury.protocol.errors import FedjuryError

UNRECORDED = (
    " The ledger does not show that yet, so the others treat this site as absent; "
    "its daemon keeps trying, and `fedjury status` says what is in the way."
)


def withdraw(
    folder: Folder,
    job: Annotated[str, job_option("Its name or id. [default: the unfinished one]")] = "",
    invitation: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Withdraw an invitation instead: its id, name or token."),
    ] = None,
    auditor: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Withdraw this auditor's grant for the job instead."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    if invitation is not None:
        if job or auditor is not None:
            raise FedjuryError("an invitation belongs to no job or auditor; give it alone")
        if "fedjury-invitation-" in invitation:
            invitee = Identity.from_seed(Invitation.from_token(invitation).seed)
            invitation = invitation_id(invitee.signer.address)
        revoked = ask(folder, commands.RevokeInvitation(invitation), str)
        answer(as_json, {"invitation": revoked}, f"Invitation {revoked} admits nobody now.")
    elif auditor is not None:
        audited = ask(folder, commands.DismissAuditor(auditor, job), bytes)
        line = f"{auditor} gets nothing more of job {short(audited)}, and keeps what it has."
        answer(as_json, {"job": audited, "auditor": auditor}, line)
    else:
        departed = ask(folder, commands.WithdrawFromJob(job), Departed)
        line = f"This site has withdrawn from job {short(departed.job or b'')}."
        answer(as_json, departed, line + UNRECORDED * (not departed.recorded))


def leave(folder: Folder, as_json: AsJson = False) -> None:
    departed = ask(folder, commands.LeaveFederation(), Departed)
    line = "This site has left the federation, and works on no job."
    if departed.hosts_ledger:
        line += (
            " It still hosts the ledger: keep its daemon running until the members have moved "
            "that with `fedjury move`."
        )
    elif not departed.recorded:
        line += UNRECORDED
    answer(as_json, departed, line)

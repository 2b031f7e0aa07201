"""`fedjury auditor` and `grant`: letting someone who is no member read one job."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.audit import access
from fedjury.node.audit.access import AuditRequest, from_token, make_auditor, to_token
from fedjury.node.cli.options import Folder, JobSelector
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.cli.progress import run_to_end
from fedjury.node.config.home import Home


def auditor(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder for the auditor's keys.")],
    name: Annotated[str, typer.Option(help="The name that the ledger will show.")] = "",
    as_json: AsJson = False,
) -> None:
    request = make_auditor(folder, name).request
    if as_json:
        show_json({"name": request.name, "request": to_token(request)})
        return
    say("Send this request to each site, for `fedjury grant DIR REQUEST`:", stderr=True)
    say(to_token(request))


def grant(
    folder: Folder,
    request: Annotated[
        str, typer.Argument(metavar="REQUEST", help="What the auditor's `fedjury auditor` printed.")
    ],
    job: JobSelector = "",
    as_json: AsJson = False,
) -> None:
    asked = from_token(AuditRequest, request)
    ballot, audit_pass = run_to_end(access.grant(Home(folder), asked, job))
    if as_json:
        show_json({"job": audit_pass.job, "ballot": ballot, "pass": to_token(audit_pass)})
        return
    say(ballot.outcome(), stderr=True)
    say("Send the auditor this pass, for `fedjury collect DIR BUNDLE --pass PASS`:", stderr=True)
    say(to_token(audit_pass))

"""`fedjury auditor` and `grant`: letting someone who is no member read one job."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.cli import evidence
from fedjury.node.cli.options import Folder, JobSelector
from fedjury.node.cli.output import AsJson, say, show_json


def auditor(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder for the auditor's keys.")],
    name: Annotated[str, typer.Option(help="The name that the ledger will show.")] = "",
    as_json: AsJson = False,
) -> None:
    """Make an outside auditor's keys, and print the request to send to a job's sites."""
    from fedjury.node.audit.access import make_auditor, to_token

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
    """Vote to give an outside auditor one job's keys, updates and reports. A majority decides."""
    from fedjury.node.audit import access
    from fedjury.node.config.home import Home

    asked = access.from_token(access.AuditRequest, request)
    ballot, audit_pass = evidence.run_to_end(access.grant(Home(folder), asked, job))
    if as_json:
        show_json({"job": audit_pass.job, "ballot": ballot, "pass": access.to_token(audit_pass)})
        return
    say(ballot.outcome(), stderr=True)
    say("Send the auditor this pass, for `fedjury collect DIR BUNDLE --pass PASS`:", stderr=True)
    say(access.to_token(audit_pass))

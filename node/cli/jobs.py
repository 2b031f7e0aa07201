"""`fedjury jobs`."""

from fedjury.node.admin.job_selection import jobs_of, short
from fedjury.node.admin.status import job_status
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.deployment.runs import compare_runs
from fedjury.node.store.history import open_records


def jobs(folder: Folder, as_json: AsJson = False) -> None:
    home = Home(folder)
    name = home.membership().name
    with open_records(home) as (store, registry):
        every = (
            job_status(name, registry, store, x, store.job(x.id), store.last_outcome(x.id))
            for x in jobs_of(registry, name)
        )
        states = [(s.job, "failed" if s.failed else s.state) for s in every if s.job]
        runs = compare_runs(store, states)
    if as_json:
        show_json({"jobs": runs})
    elif not runs:
        say("There is no job yet.")
    else:
        header = ("job", "state", "pooled (95% interval)", "here", "changed")
        rows = ((f"{r.name} {short(r.id)}", r.state, r.result, r.use, r.summary) for r in runs)
        show_table("Oldest first", header, rows)

"""`fedjury privacy`."""

from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.store.account import read_account
from fedjury.node.store.history import open_records


def privacy(folder: Folder, as_json: AsJson = False) -> None:
    home = Home(folder)
    with open_records(home) as (store, registry):
        account = read_account(home.membership().name, home.config().policy, registry, store)
    if as_json:
        show_json(account)
        return
    rows = [
        (
            c.job.hex()[:12],
            c.name,
            c.state,
            c.privacy,
            "no guarantee" if c.epsilon is None else f"{c.epsilon:.3g}",
        )
        for c in account.charges
    ]
    if rows:
        show_table(
            "Jobs that this site has approved", ("job", "name", "state", "privacy", "ε"), rows
        )
    say(
        f"Private jobs have spent or reserved ε = {account.epsilon:.3g} of this site's "
        f"{account.limit:g}, at δ = {account.delta:g}. "
        f"One more job may have up to ε = {account.epsilon_left:.3g}."
    )
    if not account.guaranteed:
        say("An open job has used this site's data, so no guarantee remains for its patients.")

"""`fedjury privacy`."""

import math
from collections.abc import Iterator

from fedjury.node.admin.job_selection import short
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.runtime.text import listed
from fedjury.node.store.account import Balance, Charge
from fedjury.node.store.history import open_account


def privacy(folder: Folder, as_json: AsJson = False) -> None:
    with open_account(Home(folder)) as account:
        statement, policy = account.statement(), account.policy
    if as_json:
        show_json(statement)
        return
    if statement.charges:
        header = ("job", "name", "data", "state", "privacy", "ε")
        show_table("Jobs that this site has consented to", header, map(_row, statement.charges))
    say(
        f"This site accepts {listed(policy.privacy) or 'no'} jobs. "
        f"Its budget is ε = {statement.limit:g} at δ = {statement.delta:g}."
    )
    balances = {f"the data {alias}": balance for alias, balance in statement.disjoint.items()}
    for data, balance in (
        balances | {"any other data" if balances else "its data": statement}
    ).items():
        say(" ".join(_describe(data, balance)))


def _row(charge: Charge) -> tuple[str, ...]:
    epsilon = "no guarantee" if charge.epsilon is None else f"{charge.epsilon:.3g}"
    return short(charge.job), charge.name, charge.data, charge.state, charge.privacy, epsilon


def _describe(data: str, balance: Balance) -> Iterator[str]:
    yield f"On {data}, private jobs have spent or reserved ε = {balance.epsilon:.3g}."
    # Rounded down, but for the accounting's own margin, so that a job may ask for this figure.
    left = math.floor(balance.epsilon_left * 100 * (1 + 1e-6)) / 100
    yield f"One more may have up to ε = {left:g}." if left else "Nothing is left."
    if not balance.guaranteed:
        yield "But the site has consented to a job that is not private, so no guarantee remains."

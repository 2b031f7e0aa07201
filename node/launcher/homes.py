"""Founding a federation on loopback. Afterwards every site is a member, and no daemon runs."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fedjury.node.admin.founding import found, join
from fedjury.node.admin.tokens import Invitation
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.config.home import Home
from fedjury.node.config.settings import ANY_JOB, Config, Consent
from fedjury.node.daemon import open_operator, open_worker
from fedjury.roles.adversary import Adversary

Settings = Mapping[str, Any]
"""Fields of `Config`."""


async def make_homes(sites: Mapping[str, tuple[Home, Settings]]) -> None:
    """The first site is the founder. Raises FedjuryError.

    By default a site listens on a free port and approves the founder's jobs.
    """
    founder, *others = sites
    homes, configs = {name: home for name, (home, _) in sites.items()}, {}
    for name, endpoint in zip(sites, free_loopback_endpoints(len(sites)), strict=True):
        usual = Config(format=1, listen=endpoint, advertise=(endpoint,), policy=ANY_JOB)
        settings = {"consent": Consent(submitters=(founder,)), **sites[name][1]}
        configs[name] = replace(usual, **settings)
    await found(homes[founder], founder, configs[founder])
    if not others:
        return
    async with (
        open_worker(homes[founder]) as worker,
        open_operator(homes[founder], worker.ask, Adversary(), works=False) as operator,
    ):
        for name in others:
            invitation = Invitation.from_token(await operator.members.invite(name, hours=1))
            await join(homes[name], invitation, name, configs[name])

"""Finding what stands in a home's way. One fault hides no other that can still be looked for."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from fedjury.contracts.blocks import domain_of
from fedjury.contracts.mirror import read_entries
from fedjury.node.admin.commands import GetStatus, Refetch, Status
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.audit.chain import check_ledger
from fedjury.node.audit.findings import Findings
from fedjury.node.config.home import BusyError, Home, Secret, load
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Config
from fedjury.node.dispatch import execute_in
from fedjury.node.maintenance import damage, machine, network
from fedjury.node.maintenance.checks import Check
from fedjury.node.runtime.diagnostics import explain
from fedjury.node.store.database import Store
from fedjury.node.transport.ledger import open_external
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.registry import Registry, by_call


class Doctor:
    def __init__(self, home: Home) -> None:
        """Raises FedjuryError if the folder is no home."""
        self._home = home
        self._membership = home.membership()
        self._registry = Registry(self._membership.domain)
        self._checks: list[Check] = []

    async def examine(self) -> list[Check]:
        home, add, extend = self._home, self._checks.append, self._checks.extend
        config = status = None
        with self._checking("settings"):
            config = home.config()
            add(Check("settings", "ok", f"{home.config_file} is valid"))
        with self._checking("daemon"):
            status = await self._daemon()
        with self._checking("file system"):
            add(machine.file_system(home))
        with self._checking("ledger"):
            await self._ledger()
        if home.chain.exists():
            with self._checking("chain"):
                add(await asyncio.to_thread(damage.chain, home, self._membership.ledger))
        with self._checking("keys"):
            add(self._keys())
        needed = await asyncio.to_thread(self._files, config)
        with self._checking("disk"):
            extend(machine.disk(home, needed))
        if config:
            with self._checking("data versions"):
                add(await asyncio.to_thread(damage.data_versions, home))
            with self._checking("data"):
                extend(machine.data(home, config))
            add(await asyncio.to_thread(machine.device, config))
            with self._checking("members"):
                await self._network(config, status)
        return self._checks

    @contextmanager
    def _checking(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (FedjuryError, OSError) as error:
            self._checks.append(Check(subject, "failed", explain(error)))

    async def _daemon(self) -> Status | None:
        try:
            status = await command(self._home, GetStatus(), Status)
        except NotRunningError as error:
            with self._home.locked():  # It fails if a daemon is there and does not answer.
                self._checks.append(Check("daemon", "warning", str(error)))
            return None
        troubles = [*filter(None, (status.halted, *status.troubles))]
        self._checks += [Check("daemon", "failed", trouble) for trouble in troubles] or [
            Check("daemon", "ok", "it runs, and reports no trouble")
        ]
        return status

    async def _ledger(self) -> None:
        home, membership, add = self._home, self._membership, self._checks.append
        fault, findings = damage.database_fault(home.mirror), Findings()
        try:
            for entries in () if fault else by_call(read_entries(home.mirror)):
                self._registry.apply_call(entries, verify_signatures=False)
        except InvalidError as error:
            fault = str(error)
        if fault:
            add(damage.damaged_ledger("ledger", home.mirror, fault))
            return
        if not self._registry.position:
            add(Check("ledger", "warning", "this site has no copy yet; its daemon fetches one"))
            return
        where = (home.mirror, membership.domain, membership.name, findings)
        if membership.host:
            await check_ledger(*where, "", membership.moves)
        else:
            async with open_external(home) as transport:
                await check_ledger(*where, transport, membership.moves)
        # What the host has signed falsely is proof to keep, and no damage.
        if found := sorted(findings.found, key=lambda finding: finding.kind != "false")[:1]:
            detail = f"block {found[0].name}: {found[0].detail}"
            add(
                Check("ledger", "failed", f"{detail}; see `fedjury audit`")
                if found[0].kind == "false"
                else damage.damaged_ledger("ledger", home.mirror, detail)
            )
        else:
            source = f"{membership.host_name}'s seals" if membership.host else "the network"
            add(
                Check("ledger", "ok", f"this site's {self._registry.position} entries fit {source}")
            )

    def _keys(self) -> Check:
        home, name = self._home, self._membership.name
        paths = (home.identity_file, *filter(Path.exists, [home.next_identity_file]))
        profiles = [load(path, Identity).profile(()) for path in paths]
        if self._membership.host_name == name:
            authority = Signer(load(home.authority_file, Secret).secret)
            if domain_of(authority.address) != self._membership.ledger:
                return Check("keys", "failed", f"{home.authority_file} is damaged; restore it")
        if self._registry.is_removed(name):
            return Check("keys", "failed", "this site is no longer a member")
        if listed := self._registry.profiles().get(name):
            keys = (listed.address, listed.certificate, listed.exchange)
            if keys not in [(p.address, p.certificate, p.exchange) for p in profiles]:
                detail = "they are not those that the ledger lists; restore the latest backup's"
                return Check("keys", "failed", detail)
        if home.keys.stat().st_mode & home.identity_file.stat().st_mode & 0o044:
            return Check("keys", "warning", f"others may read them; run `chmod 700 {home.keys}`")
        return Check("keys", "ok", "they are private" + ", and fit the ledger" * bool(listed))

    def _files(self, config: Config | None) -> int:
        """Return how many bytes the unfinished jobs' models have yet to take."""
        store, needed = None, 0
        with ExitStack() as stack:
            with self._checking("store"):
                self._checks.append(check := damage.store(self._home))
                if check.state == "ok" and self._home.store.exists():
                    store = stack.enter_context(closing(Store(self._home.store)))
                    needed = self._growth(store, config.job_models_mib << 20 if config else 0)
            with self._checking("models"):
                self._checks += damage.models(self._home, store)
        return needed

    def _growth(self, store: Store, budget: int) -> int:
        """A round leaves its model, this site's update, and about a third of the others'."""
        needed = 0
        for entry in self._registry.jobs.values():
            if not entry.has_ended and store.has_consent(entry.id) and (job := store.job(entry.id)):
                a_round = job.model_bytes * (2 + len(job.members("trainer")) // 3)
                to_come = a_round * max(0, job.rounds - entry.committed_rounds)
                room = max(0, budget - a_round * entry.committed_rounds) if budget else to_come
                needed += min(to_come, room)
        return needed

    async def _network(self, config: Config, status: Status | None) -> None:
        host, others = self._membership.host, self._registry.profiles()
        if host and self._registry.position < host.position:
            others[host.name] = host.profile
        others.pop(self._membership.name, None)
        if not status:
            self._checks += network.free_ports(config)
        if config.proxy:
            self._checks.append(await network.proxy(config.proxy))
        self._checks += await network.members(self._home, config, others, host, status)


async def repair(home: Home) -> list[str]:
    """Have what is damaged fetched again. Return what was done. Raises FedjuryError."""
    checks = await Doctor(home).examine()
    damaged = [Path(path) for check in checks for path in check.damaged]
    if ledgers := [path for path in damaged if path.suffix == ".sqlite"]:
        with suppress(BusyError), home.locked():
            for path in ledgers:
                damage.set_aside(path)
            return [
                f"Set {path} aside. Start the daemon, which fetches it again." for path in ledgers
            ]
        raise FedjuryError(f"{ledgers[0]} is damaged and in use; stop the daemon, and try again")
    if all(check.state == "ok" for check in checks if check.subject == "models"):
        return []
    for path in damaged:
        damage.set_aside(path)
    return [f"Fetched {await execute_in(home, Refetch(), int)} models again."]

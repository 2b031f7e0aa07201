"""Flower's side: the same job in either of its modes, over TLS on loopback."""

import datetime
import ipaddress
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedjury.node.config.endpoints import free_loopback_endpoints, parse_endpoint
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.benchmarks.fashion import LENET
from fedjury.scripts.benchmarks.meter import Meter, environment
from fedjury.scripts.benchmarks.portable.dummy_model import DummyModel
from fedjury.scripts.benchmarks.portable.lenet import lenet
from fedjury.scripts.benchmarks.portable.run_config import FOLDER, RunConfig
from fedjury.scripts.benchmarks.results import AbsentError
from fedjury.scripts.benchmarks.runs import Case, Run, Side

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
APP = {
    "project": {"name": "portable", "version": "1.0.0", "description": "A benchmark"},
    "tool": {
        "flwr": {
            "app": {
                "publisher": "fedjury",
                "components": {
                    "serverapp": "portable.current:server",
                    "clientapp": "portable.current:client",
                },
            }
        }
    },
}


@dataclass(frozen=True)
class Flower:
    python: str
    version: str
    programs: Path


def find_flower(python: str) -> Flower:
    """Raises AbsentError."""
    ask = "import importlib.metadata as m, sysconfig as s; m.version('torch');"
    ask += "print(m.version('flwr'), s.get_path('scripts'))"
    if found := shutil.which(python):
        answer = subprocess.run([found, "-c", ask], capture_output=True, text=True)
        if answer.returncode == 0:
            version, programs = answer.stdout.strip().split(" ", 1)
            return Flower(os.path.abspath(found), version, Path(programs))
    raise AbsentError("Flower is absent; name a Python with flwr and torch by --flower-python")


async def run_flower(
    flower: Flower, side: Side, case: Case, folder: Path, data: Sequence[Path]
) -> Run:
    """Raises FedjuryError."""
    tuned = side == "Flower, fastest, tuned"
    _write_app(
        folder,
        RunConfig(case.sites, case.rounds, case.dummy_bytes, [*map(str, data)], LENET, tuned),
    )
    env = environment(case.threads) | OFFLINE
    env |= {FOLDER: str(folder), "PATH": f"{flower.programs}{os.pathsep}{env['PATH']}"}
    env |= {"FLWR_HOME": str(folder / "home")}

    def rounds() -> list[dict[str, Any]]:
        ended = [json.loads(x) for x in (folder / "rounds.jsonl").read_text().split("\n")[:-1]]
        if any(round["answers"] != case.sites for round in ended):
            raise FedjuryError(f"a Flower client failed: {meter.log('site-0').read_text()[-600:]}")
        return ended

    with closing(Meter(folder, env)) as meter:
        start = _start_current if side == "Flower, current" else _start_fastest
        await start(meter, flower, case.sites, folder)
        await meter.until(lambda: len(rounds()) == case.rounds)
    return Run(
        [round["time"] for round in rounds()], meter.samples, accuracy=rounds()[-1]["accuracy"]
    )


async def _start_fastest(meter: Meter, flower: Flower, sites: int, folder: Path) -> None:
    [address] = free_loopback_endpoints(1)
    program = ("env", "--chdir=app", flower.python, "-m", "portable.fastest", address)
    meter.start("server", *program)
    await meter.until(lambda: _listens(address))
    for site in range(sites):
        meter.start(f"site-{site}", *program, str(site))


async def _start_current(meter: Meter, flower: Flower, sites: int, folder: Path) -> None:
    address, *own = free_loopback_endpoints(1 + sites)
    connection = {"address": address, "root-certificates": str(folder / "ca.pem")}
    (folder / "home").mkdir()
    config = {"superlink": {"default": "bench", "bench": connection}}
    (folder / "home/config.toml").write_text(tomli_w.dumps(config))

    def bound(endpoint: str) -> tuple[str, ...]:
        return "--host=127.0.0.1", f"--port={parse_endpoint(endpoint)[1]}"

    meter.start(
        "server",
        flower.programs / "flower-superlink",
        *bound(address),
        f"--ssl-ca-certfile={folder / 'ca.pem'}",
        f"--ssl-certfile={folder / 'server.pem'}",
        f"--ssl-keyfile={folder / 'server.key'}",
        "--disable-runtime-dependency-installation",
    )
    await meter.until(lambda: _listens(address))
    for site, endpoint in enumerate(own):
        meter.start(
            f"site-{site}",
            *("env", f"FLWR_HOME={folder / f'home-{site}'}", flower.programs / "flower-supernode"),
            *bound(endpoint),
            f"--superlink={address}",
            f"--root-certificates={folder / 'ca.pem'}",
            f"--node-config=site={site}",
        )
    meter.start("submitter", flower.programs / "flwr", "run", folder / "app", "bench")


def _listens(endpoint: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(parse_endpoint(endpoint)) == 0


def _write_app(folder: Path, config: RunConfig) -> None:
    source, caches = Path(__file__).with_name("portable"), shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, folder / "app/portable", ignore=caches)
    (folder / "app/pyproject.toml").write_text(tomli_w.dumps(APP))
    (folder / "config.json").write_text(json.dumps(asdict(config)))
    (folder / "rounds.jsonl").touch()
    torch.manual_seed(0)
    model = DummyModel(config.dummy_bytes) if config.dummy_bytes else lenet()
    np.savez(folder / "start.npz", *(values.numpy() for values in model.state_dict().values()))
    _write_certificates(folder)


def _write_certificates(folder: Path) -> None:
    """A throw-away authority, and the server's certificate from it."""
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server")}
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key())
    for name, key in keys.items():
        own = signs if name == "ca" else x509.SubjectAlternativeName([loopback])
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=ca"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(x509.BasicConstraints(name == "ca", None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, critical=False)
            .add_extension(own, critical=False)
            .sign(keys["ca"], hashes.SHA256())
        )
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    secret = keys["server"].private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "server.key").write_bytes(secret)

"""Flower's side: the same job in each of its modes, over TLS."""

import datetime
import ipaddress
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedjury.scripts.benchmarks.links import host
from fedjury.scripts.benchmarks.meter import Meter
from fedjury.scripts.benchmarks.peers import PORT, Peer
from fedjury.scripts.benchmarks.runs import Case, Side

ADDRESS = f"{host(0)}:{PORT}"
APPS = {"Flower, current": "portable.current", "Flower, SecAgg+": "portable.summed"}


async def start_flower(meter: Meter, flower: Peer, side: Side, case: Case, folder: Path) -> None:
    _write_certificates(folder)
    if side in APPS:
        _write_settings(folder, APPS[side])
        await _start_superlink(meter, flower, case, folder)
        return
    program = ("env", "--chdir=app", flower.python, "-m", "portable.fastest", ADDRESS)
    meter.start("server", *program)
    await meter.until(lambda: meter.listens("server", PORT))
    for site, name in enumerate(case.names):
        meter.start(name, *program, str(site))


async def _start_superlink(meter: Meter, flower: Peer, case: Case, folder: Path) -> None:
    meter.start(
        "server",
        flower.programs / "flower-superlink",
        *(f"--host={host(0)}", f"--port={PORT}"),
        f"--ssl-ca-certfile={folder / 'ca.pem'}",
        f"--ssl-certfile={folder / 'server.pem'}",
        f"--ssl-keyfile={folder / 'server.key'}",
        "--disable-runtime-dependency-installation",
    )
    await meter.until(lambda: meter.listens("server", PORT))
    for site, name in enumerate(case.names):
        meter.start(
            name,
            *("env", f"FLWR_HOME={folder / f'home-{site}'}", flower.programs / "flower-supernode"),
            *("--host=127.0.0.1", f"--port={PORT + 1 + site}"),
            f"--superlink={ADDRESS}",
            f"--root-certificates={folder / 'ca.pem'}",
            f"--node-config=site={site}",
        )
    meter.start("submitter", flower.programs / "flwr", "run", folder / "app", "bench")


def _write_settings(folder: Path, module: str) -> None:
    components = {"serverapp": f"{module}:server", "clientapp": f"{module}:client"}
    app = {
        "project": {"name": "portable", "version": "1.0.0", "description": "A benchmark"},
        "tool": {"flwr": {"app": {"publisher": "fedjury", "components": components}}},
    }
    (folder / "app/pyproject.toml").write_text(tomli_w.dumps(app))
    connection = {"address": ADDRESS, "root-certificates": str(folder / "ca.pem")}
    (folder / "home").mkdir()
    config = {"superlink": {"default": "bench", "bench": connection}}
    (folder / "home/config.toml").write_text(tomli_w.dumps(config))


def _write_certificates(folder: Path) -> None:
    """A throw-away authority, and the server's certificate from it."""
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server")}
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.IPAddress(ipaddress.ip_address(host(0)))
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

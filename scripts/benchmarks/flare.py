"""NVIDIA FLARE's side: in its simulator, or provisioned with mutual TLS as in production."""

import json
import shutil
from pathlib import Path

from fedjury.scripts.benchmarks.links import host
from fedjury.scripts.benchmarks.meter import Meter
from fedjury.scripts.benchmarks.peers import PORT, Peer
from fedjury.scripts.benchmarks.runs import Case, Side

POLL_SECONDS = 0.05
ADMIN = "admin@bench.invalid"
BUILDERS = {
    "workspace.WorkspaceBuilder": {},
    "static_file.StaticFileBuilder": {"config_folder": "config", "scheme": "tcp"},
    "cert.CertBuilder": {},
    "signature.SignatureBuilder": {},
}


async def start_flare(meter: Meter, flare: Peer, side: Side, case: Case, folder: Path) -> None:
    job, program = _write_job(folder, case), flare.programs / "nvflare"
    if side == "FLARE, simulator":
        sites = ("-n", str(case.sites), "-t", str(case.sites))
        meter.start("server", program, "simulator", job, "-w", folder / "simulator", *sites)
        return
    meter.start("submitter", program, "provision", "-p", _write_project(folder, case), "-w", folder)
    await meter.until(lambda: meter.has_ended("submitter"))
    kits = folder / "bench/prod_00"
    resources = kits / "server/local/resources.json.default"
    resources.write_text(resources.read_text().replace("/tmp/nvflare", str(folder)))
    for name in ("server", *case.names):
        kind = "server" if name == "server" else "client"
        meter.start(
            name,
            *(flare.python, "-m", f"nvflare.private.fed.app.{kind}.{kind}_train"),
            *("-m", kits / name, "-s", f"fed_{kind}.json", "--set", "secure_train=true"),
            *(f"uid={name}", "org=bench", "config_folder=config"),
        )
        await meter.until(lambda: meter.listens("server", PORT))
    await meter.until(lambda: f"Total clients: {case.sites}" in meter.log("server").read_text())
    submit = ("env", "--chdir=app", flare.python, "-m", "portable.flare")
    meter.start("submitter", *submit, kits / ADMIN, job)


def _write_project(folder: Path, case: Case) -> Path:
    participants: list[dict[str, object]] = [
        {"name": "server", "type": "server", "fed_learn_port": PORT, "default_host": host(0)},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
    ]
    participants += [{"name": name, "type": "client"} for name in case.names]
    project = {
        "api_version": 3,
        "name": "bench",
        "description": "A benchmark",
        "participants": [participant | {"org": "bench"} for participant in participants],
        "builders": [{"path": f"nvflare.lighter.impl.{p}", "args": a} for p, a in BUILDERS.items()],
    }
    (path := folder / "project.yml").write_text(json.dumps(project))
    return path


def _write_job(folder: Path, case: Case) -> Path:
    files: dict[str, dict[str, object]] = {
        "meta": {"name": "bench", "min_clients": case.sites, "deploy_map": {"app": ["@ALL"]}},
        "app/config/config_fed_server": {
            "server": {"task_request_interval": POLL_SECONDS},
            "workflows": [{"id": "average", "path": "portable.flare.Server"}],
        },
        "app/config/config_fed_client": {
            "default_task_fetch_interval": POLL_SECONDS,
            "executors": [{"tasks": ["train"], "executor": {"path": "portable.flare.Client"}}],
        },
    }
    shutil.copytree(folder / "app", (job := folder / "job") / "app/custom")
    (job / "app/config").mkdir()
    for name, content in files.items():
        (job / f"{name}.json").write_text(json.dumps({"format_version": 2, **content}))
    return job

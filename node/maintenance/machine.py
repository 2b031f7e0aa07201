"""Checks on the machine: its disk and file system, the data's paths, and the device."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config
from fedjury.node.maintenance.checks import Check
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.storage import files

NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "davfs", "afs", "9p", "virtiofs"),
    *("lustre", "gpfs", "beegfs", "ceph", "cephfs", "ceph-fuse", "glusterfs", "panfs", "wekafs"),
    *("gfs2", "ocfs2", "vboxsf", "sshfs", "s3fs", "gcsfuse", "rclone", "juicefs"),
}
LOW_DISK_BYTES = 2**30


def file_system(home: Home) -> Check:
    """Only the databases matter: a cluster's worker needs `models/` and `worker/` shared."""
    mounts = {Path(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
    for path in (home.store, home.mirror, home.chain):
        place = path.resolve()
        kind = next((mounts[p] for p in (place, *place.parents) if p in mounts), "")
        if kind.removeprefix("fuse.") in NETWORK_FILE_SYSTEMS:
            return Check(
                "file system",
                "failed",
                f"{place} is on a network file system ({kind}), where SQLite's write-ahead log "
                "does not work; move the home to a local disk, and link models/ and worker/ to "
                "the share if a cluster needs them",
            )
    return Check("file system", "ok", "the databases are on none of the known network ones")


def disk(home: Home, needed: int) -> Iterator[Check]:
    """`needed` is what the unfinished jobs' models have yet to take."""
    folders = [folder for folder in (home.folder, home.models) if folder.is_dir()]
    for device, folder in {folder.stat().st_dev: folder for folder in folders[::-1]}.items():
        free = shutil.disk_usage(folder).free
        has_models = device == folders[-1].stat().st_dev
        wanted, detail = (
            LOW_DISK_BYTES + needed * has_models,
            f"{free >> 20} MiB are free in {folder}",
        )
        try:
            with files.spooled(folder, [bytes(4096)]) as probe:
                files.sync(probe)
        except FedjuryError as error:
            yield Check("disk", "failed", str(error))
            continue
        if free >= wanted:
            yield Check("disk", "ok", detail)
        else:
            advice = "free some space, lower `job_models_mib`, or run `fedjury purge`"
            yield Check("disk", "warning", f"{detail}, and {wanted >> 20} should be; {advice}")


def data(home: Home, config: Config) -> Iterator[Check]:
    for alias, reference in config.data.items():
        path, subject = Path(home.locate(reference)), f"data {alias}"
        if not os.access(path, os.R_OK):
            yield Check(subject, "failed", f"cannot read {path}; mount it, or mend node.toml")
        elif path.is_dir() and not any(path.iterdir()):
            yield Check(subject, "failed", f"{path} is empty; is it mounted?")
        else:
            yield Check(subject, "ok", f"{path} is there; `fedjury check` reads it")


def device(config: Config) -> Check:
    if config.launcher:
        if not shutil.which(config.launcher[0]):
            return Check("device", "failed", f"the launcher {config.launcher[0]} is not on PATH")
        launcher = config.launcher[0]
        return Check("device", "ok", f"the worker runs behind {launcher}, which was not started")
    import torch  # Slow to import.

    from fedjury.roles.pytorch.network import choose_device

    try:
        chosen = choose_device(config.device)
        torch.ones(2, device=chosen).sum().item()
    except (FedjuryError, RuntimeError) as error:
        return Check("device", "failed", str(error).partition("\n")[0])
    if config.device == "auto" and chosen.type == "cpu" and Path("/dev/nvidia0").exists():
        advice = "install its CUDA build, or a newer driver"
        return Check("device", "warning", f"torch cannot use this machine's GPU; {advice}")
    return Check("device", "ok", f"torch {torch.__version__} computes on {chosen}")

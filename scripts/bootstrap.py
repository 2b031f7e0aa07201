"""Set up .venv in the checkout, if that is still to do, and run something in it.

    python3 scripts/bootstrap.py demo [OPTIONS]    or any other fedjury command
    python3 scripts/bootstrap.py test [OPTIONS]    the tests, with pytest's options
    python3 scripts/bootstrap.py bench [OPTIONS]   the benchmark
    python3 scripts/bootstrap.py lint              ruff and mypy

It needs nothing but Python.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
FOLDERS = ("contracts", "node", "protocol", "roles", "scripts")


def run(*command: object) -> None:
    """What a step prints goes to standard error, so that `--json` stays one document."""
    words = [str(word) for word in command]
    if status := subprocess.call(words, cwd=ROOT, stdout=sys.stderr):
        sys.exit(f"`{' '.join(words)}` failed with status {status}")


def once(step: str, inputs: str, product: Path, *command: object) -> None:
    """Run a step unless it has made its product from the same inputs."""
    stamp, state = VENV / f"{step}.stamp", hashlib.sha256(inputs.encode()).hexdigest()
    if not (product.exists() and stamp.exists() and stamp.read_text() == state):
        print(f"Installing {step}...", file=sys.stderr)
        run(*command)
        stamp.write_text(state)


def install(extra: str = "") -> None:
    once("a virtual environment", "", PYTHON, sys.executable, "-m", "venv", "--clear", VENV)
    # A strict editable install is a tree of links, which mypy can follow and a new file outdates.
    sources = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.*"))
    names = sorted(str(path) for path in sources if path.suffix != ".pyc")
    pins = [(ROOT / name).read_text() for name in ("pyproject.toml", "constraints.txt")]
    target = f".[{extra}]" if extra else "."
    once(
        f"fedjury[{extra}]" if extra else "fedjury",
        repr((names, pins)),
        ROOT / "build",
        *(PYTHON, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"),
        *("--config-settings", "editable_mode=strict", "--editable", target),
    )


def main() -> None:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit("fedjury needs Python 3.11, 3.12 or 3.13; run this script with one of those")
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit(
            "torch has no release for Intel Macs that fedjury can use; run it in a Linux virtual "
            "machine, or, if this Mac has Apple silicon, with a Python built for arm64"
        )
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    task, *options = sys.argv[1:]
    if task == "lint":
        install("lint")
        for tool in (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",)):
            run(PYTHON, "-m", *tool)
        return
    if task in ("test", "bench"):
        install("test")
        if npm := shutil.which("npm"):
            lock = (ROOT / "package-lock.json").read_text()
            command = (npm, "ci", "--no-audit", "--no-fund")
            once("solc and the test chains", lock, ROOT / "node_modules", *command)
    else:
        install()
    if task == "test":
        os.chdir(ROOT)
        # Many tests wait for daemons and block times, so three workers keep two cores busy.
        parallel = ("--numprocesses=3", "--dist=loadgroup", "--no-loadscope-reorder")
        arguments = ["-m", "pytest", *parallel, *options]
    elif task == "bench":
        arguments = ["-P", str(ROOT / "scripts/bench.py"), *options]
    else:
        arguments = ["-P", "-m", "fedjury.node", task, *options]
    os.execv(PYTHON, [str(PYTHON), *arguments])


if __name__ == "__main__":
    main()

"""Compile the registry with the pinned solc (`npm ci` installs it), or check the shipped result."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = {
    "evmVersion": "london",  # the last fork that Clique chains run
    "viaIR": True,
    "optimizer": {"enabled": True, "runs": 2000},
    "metadata": {"bytecodeHash": "none"},
    "outputSelection": {"*": {"*": ["abi", "evm.bytecode.object"]}},
}
COMPILE = """
const solc = require("solc");
const result = JSON.parse(solc.compile(require("fs").readFileSync(0, "utf8")));
console.log(JSON.stringify({...result, compiler: solc.version()}));
"""


def compile_registry(source: str) -> str:
    request = {
        "language": "Solidity",
        "sources": {"Registry.sol": {"content": source}},
        "settings": SETTINGS,
    }
    if not (ROOT / "node_modules" / "solc").exists():
        sys.exit("solc is missing; run `npm ci` in the checkout")
    output = subprocess.check_output(
        ["node", "-e", COMPILE], input=json.dumps(request), text=True, cwd=ROOT
    )
    result = json.loads(output)
    if problems := result.get("errors"):
        sys.exit("\n".join(problem["formattedMessage"] for problem in problems))
    contract = result["contracts"]["Registry.sol"]["Registry"]
    artifact = {
        "compiler": result["compiler"],
        "abi": contract["abi"],
        "bytecode": contract["evm"]["bytecode"]["object"],
    }
    return json.dumps(artifact, indent=1) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    parser.add_argument("--source", type=Path, default=ROOT / "contracts" / "Registry.sol")
    options = parser.parse_args()
    artifact = options.source.with_suffix(".json")
    compiled = compile_registry(options.source.read_text(encoding="utf-8"))
    if not options.check:
        artifact.write_text(compiled, encoding="utf-8")
    elif artifact.read_text(encoding="utf-8") != compiled:
        sys.exit(f"{artifact.name} is not what its source compiles to; run without --check")


if __name__ == "__main__":
    main()

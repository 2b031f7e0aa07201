"""What the benchmark tells a peer's processes, and how they tell it that a round has ended."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = list[NDArray[Any]]
FOLDER = "FEDJURY_BENCH_FOLDER"


@dataclass(frozen=True)
class RunConfig:
    sites: int
    rounds: int
    dummy_bytes: int
    """The model's bytes, for a round with no training or testing; 0 for LeNet."""
    data: list[str]
    settings: dict[str, Any]
    tuned: bool


def folder() -> Path:
    return Path(os.environ[FOLDER])


def read_config() -> RunConfig:
    return RunConfig(**json.loads((folder() / "config.json").read_text()))


def starting_weights() -> Weights:
    with np.load(folder() / "start.npz") as arrays:
        return list(arrays.values())


def end_round(answers: int, accuracy: float | None = None) -> None:
    with (folder() / "rounds.jsonl").open("a") as file:
        print(
            json.dumps({"time": time.time(), "answers": answers, "accuracy": accuracy}), file=file
        )

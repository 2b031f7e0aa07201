"""The two runs of "Crowdsourcing-based Model Testing in Federated Learning" (Yi et al.)."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from fedjury.node.cli.output import say
from fedjury.node.simulation.examples import completed, read_examples, write_part
from fedjury.node.simulation.holdout import Scores
from fedjury.node.simulation.run import simulate
from fedjury.node.simulation.scenario import Scenario
from fedjury.node.simulation.trace import Trace, read_trace
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Standing, Tally
from fedjury.protocol.judging.published import PublishedRecruiter
from fedjury.protocol.rules import register

LIARS = 5


@register("recruit", "blind")
class BlindRecruiter(PublishedRecruiter, frozen=True):
    """The published recruiter without reputations, so that every judge would meet these testers.

    Once exploring is over, `always` are recruited first: the liars lie in every round.
    """

    always: tuple[str, ...] = ()

    def recruit(
        self, standing: Standing, pool: Sequence[str], round: int, seed: bytes
    ) -> tuple[str, ...]:
        wanted = len(super().recruit(standing, pool, round, seed))
        first = self.always if round > self.exploring_rounds else ()
        order = sorted(pool, key=lambda name: (name not in first, digest("blind", seed, name)))
        return tuple(name for name in pool if name in order[:wanted])


@dataclass(frozen=True)
class Setting:
    out: Path
    seed: int = 0
    epochs: int = 50
    clients: int = 370
    trainers: int = 18
    examples: int = 5000
    lengths: tuple[tuple[int, int], ...] = ((25, 25), (10, 30))
    """Each experiment's rounds of exploration and of exploitation."""

    def scenario(self, experiment: int) -> Scenario:
        exploring, exploiting = self.lengths[experiment - 1]
        recruit: dict[str, Any] = {"exploring_rounds": exploring, "examples": self.examples}
        liars = [f"site-{self.clients - 1 - number}" for number in range(LIARS)]
        # The paper holds no update out. So the models are those that every judge would train.
        rules = {"recruit": recruit | {"name": "published"}, "plan": "published", "judge": "none"}
        if experiment == 2:
            rules = {"recruit": recruit | {"name": "blind", "always": liars}, "judge": "none"}
        settings = {
            "model": "cnn",
            "optimizer": "sgd",
            "learning_rate": 0.01,
            "batch_size": 5,
            "epochs": self.epochs,
            "min_test_examples": 1,
        }
        test = str(self.out / "test.npz")
        plain = {
            "name": f"experiment-{experiment}",
            "seed": self.seed,
            # This concentration gives the sizes the deviation that the paper measured, about 8.5.
            "data": {
                "source": str(self.out / "train.npz"),
                "test": test,
                "holdout": test,
                "size_concentration": 12,
                "label_concentration": 0.7,
            },
            "sites": {"count": self.clients, "trainers": self.trainers},
            "job": {
                "rounds": exploring + exploiting,
                "privacy": "open",
                "settings": settings,
                "rules": rules,
            },
            "attacks": [{"name": "noise", "sites": liars}] if experiment == 2 else [],
            "correlate": True,
        }
        return msgspec.convert(plain, Scenario)


def decode_images(folder: Path, setting: Setting) -> None:
    """Once, since each run reads them all."""
    if not (setting.out / "test.npz").exists():
        say("decoding the images", stderr=True)
        settings = completed({}, folder / "train")
        for part in ("train", "test"):
            unfinished = setting.out / "unfinished.npz"
            write_part(unfinished, settings, read_examples(settings, folder / part), None)
            unfinished.replace(setting.out / f"{part}.npz")


def played(setting: Setting, experiment: int) -> Trace:
    """Run an experiment, unless the output folder has its trace. Raises FedjuryError."""
    scenario = setting.scenario(experiment)
    path, known = setting.out / f"{scenario.name}.trace", setting.out / "test.scores"
    if path.exists():
        trace = read_trace(path)
        job = trace.header.job
        ran = job.seed, job.workload.settings["epochs"], job.rounds, job.rules.recruit.params
        recruit = scenario.job.rule("recruit").params
        if ran != (setting.seed, setting.epochs, scenario.job.rounds, recruit):
            raise FedjuryError(f"{path} was run with other options; choose another --out")
        return trace
    # Both runs train the same models, which are then tested once.
    scores: Scores = {}
    if known.exists():
        scores = dict(decode(list[tuple[bytes, Tally]], known.read_bytes()))
    unfinished = path.with_suffix(".unfinished")
    trace = asyncio.run(simulate(scenario, unfinished, partial(say, stderr=True), scores))
    known.write_bytes(encode(list(scores.items())))
    unfinished.replace(path)
    return trace

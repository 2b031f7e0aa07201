"""A run's or a replay's results: in a folder, as JSON and on the terminal."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fedjury.node.simulation import tables
from fedjury.node.simulation.replay import first_divergence, replay
from fedjury.node.simulation.summary import Summary, summarise
from fedjury.node.simulation.trace import Trace
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Rule

FORMAT = 1


@dataclass(frozen=True)
class Results:
    traces: tuple[Trace, ...]
    summaries: tuple[Summary, ...]
    divergences: tuple[int | None, ...]

    @classmethod
    def of(cls, recorded: Trace, judges: Sequence[Rule], with_recorded: bool = True) -> "Results":
        """Raises FedjuryError."""
        traces = (recorded,) * with_recorded + tuple(replay(recorded, rule) for rule in judges)
        divergences = tuple(first_divergence(recorded, trace) for trace in traces)
        return cls(traces, tuple(map(summarise, traces)), divergences)

    def document(self) -> dict[str, Any]:
        header = self.traces[0].header
        own, *others = (
            msgspec.structs.asdict(summary) | {"other_model_from": round}
            for summary, round in zip(self.summaries, self.divergences, strict=True)
        )
        return {
            "format": FORMAT,
            "name": header.job.name,
            "seed": header.job.seed,
            "sites": len(header.job.roster),
            "planted": header.planted,
            **own,
            "compared": others,
        }

    def save(self, folder: Path) -> None:
        from fedjury.node.simulation import plots  # matplotlib is slow to import.

        plain = msgspec.to_builtins(self.document(), builtin_types=(bytes,))
        text = json.dumps(plain, indent=2, allow_nan=False, default=bytes.hex)
        (folder / "result.json").write_text(text + "\n", encoding="utf-8")
        plots.draw(folder, self.traces[0], self.summaries)

    def show(self) -> None:
        tables.show(self.summaries[0])
        if len(self.summaries) > 1 or self.divergences[0] is not None:
            tables.show_comparison(self.summaries, self.divergences)


def check_unused(folder: Path | None) -> None:
    """Raises FedjuryError."""
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedjuryError(f"{folder} is not an empty folder; choose another with --out")

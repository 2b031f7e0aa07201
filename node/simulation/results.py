"""A run's or a replay's results: as JSON, and in a folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fedjury.node.runtime.text import to_json
from fedjury.node.simulation.replay import first_divergence, replay
from fedjury.node.simulation.summary import Summary, summarise
from fedjury.node.simulation.trace import Trace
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

        (folder / "result.json").write_text(to_json(self.document()) + "\n", encoding="utf-8")
        plots.draw(folder, self.traces[0], self.summaries)

"""Evidence gathered over rounds: who goes out, why, and how they come back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.judging.arithmetic import Floats

FADING = 0.75
"""The share of suspicion that outlasts a round."""
OUT = 1.0
NOT_AT_ONCE = 1.7
"""The most strength of a sign that bad luck can give an honest site: it takes two rounds."""
MOST = 4.0
"""Suspicion stops here, so that a few clean rounds always clear it."""

SILENCES_OUT = 3
SILENCE_FORGIVEN = 0.25
"""By each report that is revealed."""
SILENT = "it keeps committing to a report and then not revealing it"


@dataclass(frozen=True)
class Finding:
    """The strongest sign against a site in one round."""

    strength: float
    reason: str


def strongest(names: Sequence[str], signs: Iterable[tuple[str, Floats]]) -> dict[str, Finding]:
    """Of signs that each would put a site out alone, the earliest gives the reason."""
    reasons, strengths = zip(*signs, strict=True)
    table = np.array(strengths)
    telling = np.argmax(np.minimum(table, 1 + OUT), axis=0)
    return {
        name: Finding(float(table[:, column].max()), reasons[telling[column]])
        for column, name in enumerate(names)
    }


def weigh(
    suspicions: Mapping[str, float], out: Mapping[str, str], findings: Mapping[str, Finding]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the new suspicions, and who is out and why. An absent site's stay as they are.

    Only strength beyond 1 adds up, or a site that is always a little unusual would be out in the
    end. A site goes out at `OUT` and comes back at 0, so that nobody flickers.
    """
    suspicions, out = dict(suspicions), dict(out)
    for name, finding in findings.items():
        suspicion = FADING * suspicions.pop(name, 0.0) + finding.strength - 1
        if suspicion > 0:
            suspicions[name] = min(suspicion, MOST)
        else:
            out.pop(name, None)
        if suspicion >= OUT:
            out.setdefault(name, finding.reason)
    return suspicions, out


def count_silences(
    silences: Mapping[str, float], revealed: Iterable[str], withheld: Iterable[str]
) -> dict[str, float]:
    """Being offline counts for nothing. Hiding a report once the others are out does."""
    counts = dict(silences)
    for name in revealed:
        counts[name] = counts.get(name, 0.0) - SILENCE_FORGIVEN
    for name in withheld:
        counts[name] = min(counts.get(name, 0.0) + 1, SILENCES_OUT + 1.0)
    return {name: count for name, count in counts.items() if count > 0}

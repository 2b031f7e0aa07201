"""A round's tasks where panels share them out, and its reports at the width of all the tasks."""

from collections.abc import Sequence

from msgspec.structs import replace

from fedjury.protocol.evidence import Details, Tally, Task
from fedjury.protocol.panels import Panels


def shared_out(tasks: Sequence[Task], panels: Panels, is_first_round: bool) -> tuple[Task, ...]:
    """Each panel gets the jury's tasks for its own members' updates.

    Probes compare all the testers, so they start from the one model that all have: the committed
    one. Before any training, that tells nothing.
    """
    shared: list[Task] = []
    for task in tasks:
        if task.kind == "base":
            shared.append(task)
        elif task.kind == "probe":
            shared += () if is_first_round else [replace(task, weights={})]
        else:
            for panel in panels:
                if task.kind == "global" or task.subject in panel:
                    weights = {name: n for name, n in task.weights.items() if name in panel}
                    shared.append(replace(task, weights=weights, testers=panel))
    return tuple(shared)


def tasks_of(tester: str, tasks: Sequence[Task]) -> tuple[Task, ...]:
    return tuple(task for task in tasks if task.is_for(tester))


def widened(tester: str, tasks: Sequence[Task], tallies: Sequence[Tally]) -> tuple[Tally, ...]:
    """Another panel's task repeats the tester's result for its own average, and has no say."""
    if len(tallies) == len(tasks):
        return tuple(tallies)
    own = zip(tasks_of(tester, tasks), tallies, strict=True)
    average = next(tally for task, tally in own if task.kind == "global")
    filler = Tally(average.examples, average.sums, Details(0, spreads=(0.0,) * len(average.sums)))
    remaining = iter(tallies)
    return tuple(next(remaining) if task.is_for(tester) else filler for task in tasks)

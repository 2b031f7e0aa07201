"""A job's file with its settings filled in, as TOML for people to read and edit."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from fedjury.roles.data.mapping import toml

_DERIVED = ("columns", "categories", "dictionary", "shape", "center", "spread")
_HEAD = """\
# Drafted from one site's data. Every site in the job will see these settings, and no privacy noise
# hides them: read them first. Answer each question by keeping or editing the lines below it.
"""


def _lines(table: Mapping[str, Any]) -> Iterator[str]:
    return (toml({key: value})[2:-2] for key, value in table.items())


def _entry(name: str, entry: Mapping[str, Any]) -> Iterator[str]:
    yield f"\n[settings.dictionary.{toml({name: 0})[2:-6]}]"
    note = "".join(c if c.isprintable() else " " for c in entry.get("note", ""))
    yield from (f"# {line}" for line in textwrap.wrap(note, 98))
    yield from _lines({key: value for key, value in entry.items() if key != "note"})
    if entry.get("type") == "number" and not {"unit", "range"} & entry.keys():
        yield '# In which unit, and what is plausible? unit = "..." and range = [least, most]'


def job_file(job: Mapping[str, Any], settings: Mapping[str, Any], head: str = _HEAD) -> str:
    """`job` is the file as it was written, and `settings` are those to add to it."""
    dictionary, own = settings.get("dictionary", {}), job.get("settings", {})
    added = {key: value for key, value in settings.items() if not (dictionary and key in _DERIVED)}
    kept = {key: value for key, value in own.items() if not (dictionary and key in _DERIVED[1:3])}
    lines = [head, *_lines({key: value for key, value in job.items() if key != "settings"})]
    lines += ["\n[settings]", *_lines(kept | added)]
    for name, entry in dictionary.items():
        lines += _entry(name, entry)
    return "\n".join(lines) + "\n"

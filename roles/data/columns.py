"""Drafting the entries that a job's dictionary lacks. An entry's `note` says what is in doubt."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import polars as pl
from msgspec import to_builtins
from msgspec.structs import replace

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.data import scaling
from fedjury.roles.data.census import Census, fine, too_few
from fedjury.roles.data.dictionary import OTHER, Entry
from fedjury.roles.data.features import FLAGS
from fedjury.roles.data.labels import column_key, is_unstated, label_key
from fedjury.roles.data.mapping import toml
from fedjury.roles.data.numerals import is_missing, readings
from fedjury.roles.data.table import Block

MAX_CATEGORIES = 200
MAX_BANDS = 12
"""Up to this many values such as "5 mg" or "3a" are categories; more are a measurement."""

_PERSON = "pat|patient(en)?|u?subj(ect)?|person|participant"
_NUMBER = "id|no|nr|nbr|num|number|nummer|#"
_PATIENT = re.compile(rf"({_PERSON}) ?({_NUMBER}|code)?|(case|record) ?id|mrn|pid")
_IDENTIFIER = re.compile(
    r"(.* )?(pid|nr|nbr|e ?mail|address|(sur|first|last|vor|nach)?name)|row|#|tel|mobile"
    r"|(.* )?(id|mrn|ssn|uid|uuid|date|dob|timestamp|birthdate|birthday|geburtstag)\d*( .*)?"
    r"|index( level \d+)?|unnamed \d+|redcap .*|medical record|.*(datum|stayid)"
    rf"|.*(telefon|\b(tele)?phone|\bfax)( ?({_NUMBER}))?|(.* )?({_PERSON}) ?code"
    rf"|(.* )?({_PERSON}|case|fall|record|accession|encounter|sample|serial|hospital|nhs|chart"
    rf"|account|admission|insurance|study|security|contact|mobile|bed|room|mr|sr) ?({_NUMBER})"
)
_CODED = re.compile(r"\b(icd|icpc|cpt|drg|snomed|loinc|zip|plz|(post|zip)?code)(\d+\w*)?\b")
QUANTITY, CODE, WORD, DATE, SERIAL, LONG, WIDTH = range(scaling.BINS, scaling.BINS + 7)
_FORMS = {
    DATE: r"(?i)^\d{1,4}[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{2,4}([ t].*)?$",
    CODE: r"^(0\d+(\.\d+)?|[A-Za-z]\d[\w.]*)$",
    QUANTITY: r"(?i)^[<>≤≥~]?=? ?-?\d[\d.,]* ?(/ ?\d+|[%°a-zµμ/]{1,8})?$",
}
_LEFT_OUT = {
    DATE: "Left out as dates. Should it be an input? Then give it as an age or a number of days.",
    SERIAL: "Left out, as it looks like a spreadsheet's dates. Is it a number after all?",
    LONG: "Left out, as it looks like an identifier. Is it a number after all?",
    WORD: 'Left out, as its values seldom repeat. Is it of type "text", or a category?',
    scaling.MISSING: "Left out, as it is empty or the same for all. Does it vary elsewhere?",
}
_NOT_PLAIN = 'Its values are no plain numbers. Can the export mend that? Else use type = "ignore".'


def _words(column: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID$)|[^\w#]", " ", column))


def names_patient(column: str) -> bool:
    return bool(_PATIENT.fullmatch(_words(column)))


def names_codes(column: str) -> bool:
    return bool(_CODED.search(_words(column)))


def by_name(column: str, header: Collection[str]) -> Entry | None:
    """What a column's name alone tells."""
    if column.endswith("_complete") and {"record_id", "redcap_event_name"} & {*header}:
        return Entry("ignore", note="Left out, as REDCap's status of a form. Is it an input?")
    note = "Left out, as it is named like an identifier or a date. Is it an input after all?"
    return Entry("ignore", note=note) if _IDENTIFIER.fullmatch(_words(column)) else None


def _kinds(cells: pl.Series, values: Array) -> Array:
    """A bin for each cell, by that cell alone."""
    kinds = scaling.bins(values)
    whole, blank = np.rint(values) == values, is_missing(cells)
    kinds[(values > 29220) & (values < 51136)] = SERIAL  # 1980 to 2040
    kinds[whole & (values > 1e6) & (np.nan_to_num(values, posinf=0) % 10 > 0)] = LONG
    words = np.isnan(np.fmax(*readings(cells))) & ~blank
    kinds[words] = WORD
    for kind in (QUANTITY, CODE, DATE):
        kinds[cells.str.contains(_FORMS[kind]).to_numpy() & (words | (kind == CODE))] = kind
    return kinds


def by_values(usual: list[str]) -> Entry | None:
    """What a column's usual values alone tell, where only pooled statistics are at hand."""
    cells = pl.Series(usual)
    kinds = set(_kinds(cells, readings(cells)[0]).tolist())
    why = kinds.pop() if len(kinds) == 1 else None
    return Entry("ignore", note=_LEFT_OUT[why]) if why in (DATE, SERIAL) else None


def _numbers_rows(values: Array) -> bool:
    """Whether they only rise, or never repeat where they lie so close that measurements would."""
    if len(values) < 22 or not np.isfinite(values).all() or (values % 1).any():
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and ((np.diff(values) > 0).all() or (gaps == 1).sum() >= 20))


def disclose(entries: Mapping[str, Entry]) -> PermanentError:
    """For what only an exact look at the data tells, and so only the operator may put in a job."""
    bare = (replace(entry, center=None, spread=None, note="") for entry in entries.values())
    lines = (toml({n: to_builtins(e)})[2:-2] for n, e in zip(entries, bare, strict=True))
    return PermanentError(
        "a private job cannot learn what some columns are; if every site may know it, write "
        f"{' and '.join(f'`{line}`' for line in lines)} under [settings.dictionary] in the job"
    )


def spellings(named: Mapping[str, float]) -> tuple[str, ...]:
    """In an order that tells no counts. Only words that differ in case are taken for one."""
    values = {}
    for value in sorted(sorted(named, key=named.__getitem__, reverse=True)[:MAX_CATEGORIES]):
        plain = " ".join(unicodedata.normalize("NFKC", value).split())
        values[label_key(plain) if re.search(r"[^\W\d]{3}", plain) else plain] = value
    return tuple(
        sorted(values.values(), key=lambda v: (len(v) * v.isdecimal() or 99, v.casefold()))
    )


def draft(
    census: Census,
    block: Block,
    patients: Array,
    given: Mapping[str, Entry | None],
    size: float,
    short: bool,
) -> dict[str, Entry]:
    """Whole entries, from a sample of the rows. Raises FedjuryError.

    A column with an entry stays an input. In a private census all rests on noisy counts alone.
    The `short` form has neither flags nor codes for missing values.
    """
    names, exact = list(given), not census.gate
    entries = {name: given[name] or Entry() for name in names}
    cells = {name: block.text(name, entries[name].missing) for name in names}
    numbers = {name: block.numbers(name, entries[name].missing) for name in names}
    kinds = np.stack([_kinds(cells[name], numbers[name]) for name in names], 1)
    counts, noise = census.counts(kinds, WIDTH, 0.08, fine(size) / 3)
    sure = noise * np.sqrt(2 * np.log(1000 * len(names)))
    seen = {n: np.where(row > sure, row, 0) for n, row in zip(names, counts, strict=True)}

    def filled(name: str) -> float:
        return float(size - seen[name][scaling.MISSING])

    def leave_out(name: str, why: int) -> None:
        if not given[name]:
            entries[name] = Entry("ignore", note=_LEFT_OUT[why])

    for name in names:
        for kind, share in ((DATE, 0.5), (SERIAL, 0.9), (LONG, 0.7)):
            if seen[name][kind] and seen[name][kind] + 2 * noise > share * filled(name):
                leave_out(name, kind)
        if not given[name] and entries[name].kind == "number" and _numbers_rows(numbers[name]):
            leave_out(name, LONG)
            if not exact:
                raise disclose({name: entries[name]})
        if exact and not filled(name):
            leave_out(name, scaling.MISSING)

    lists_codes = {name for name in names if not short and names_codes(name)}
    worded = [
        name
        for name, entry in entries.items()
        if entry.kind == "category"
        or (entry.kind == "number" and not entry.type and seen[name][QUANTITY:DATE].any())
        or (name in lists_codes and entry == Entry())
    ]
    held = [
        pl.DataFrame([cells[name].alias("value"), pl.Series(patients)]).unique()["value"].to_list()
        for name in worded
    ]
    found, least = census.names(held, 0.08, fine(size) / 3) if worded else ([], 0)
    for name, own, named in zip(worded, held, found, strict=True):
        named = {value: count for value, count in named.items() if not is_unstated(value)}
        quantities, codes, words = seen[name][QUANTITY:DATE]
        values, mostly_words = spellings(named), 2 * (codes + words) > filled(name)
        stated = [value for value in own if not is_unstated(value)]
        covered = sum(named.values()) / max(1, len(stated) if exact else filled(name) - 2 * least)
        odd = np.isnan(np.fmax(*readings(pl.Series(values, dtype=pl.String)))).any()
        coded = codes >= max(quantities + words, 3) or name in lists_codes
        banded = len(values) <= MAX_BANDS and covered > 0.8 and odd
        if not (mostly_words or coded or banded or entries[name].type):
            if 2 * quantities > filled(name):
                entries[name] = replace(entries[name], note=entries[name].note or _NOT_PLAIN)
            continue  # A measurement. Reading it names each line that has no number.
        if not values and exact and given[name]:
            raise PermanentError(
                f"no value of the column {name!r} is common enough to name; in the job's "
                'dictionary, list its `values` or give it type = "text" or "ignore"'
            )
        if not values and not exact and (given[name] or least > size / 3):
            raise too_few(f"the values of the column {name!r}")
        if not given[name] and (not values or (exact and covered <= 0.5)):
            leave_out(name, WORD)
        elif not given[name] and exact and len(set(own)) == 1:
            leave_out(name, scaling.MISSING)
        elif (
            exact
            and not (short or entries[name].type)
            and all(label_key(v) in FLAGS for v in stated)
        ):
            entries[name] = replace(entries[name], type="flag")
        else:
            listed = set(map(label_key, values))
            rare = not exact or any(label_key(value) not in listed for value in stated)
            values += (OTHER,) * (rare and OTHER not in values)
            entries[name] = replace(entries[name], type="category", values=values)

    if not (places := [at for at, name in enumerate(names) if not entries[name].is_whole]):
        return entries
    x = np.stack([numbers[names[at]] for at in places], 1)
    x[np.isinf(x)], missing = np.nan, defaultdict[int, list[float]](list)
    if exact:
        for at, column in enumerate(x.T):
            if not entries[names[places[at]]].range:
                missing[at] = scaling.codes(column)
                column[np.isin(column, missing[at])] = np.nan
        fitted = scaling.exact(np.where(x == 0, np.nan, x))
        positive = lacks_zero(*fitted) & ((x == 0).mean(0) < 0.5)
        center, spread = np.where(positive, fitted, scaling.exact(x))
    else:
        for kind, usual in ((SERIAL, 4e4), (LONG, 1e7)):
            counts[:, scaling.bins(np.array(usual))] += [seen[name][kind] for name in names]
        center, spread = scaling.noisy(census, x, size, counts[places], noise)
        positive = lacks_zero(center, spread)
    for at, name in enumerate(names[place] for place in places):
        entry = entries[name]
        unknown = sorted({*missing[at], *[0] * int(positive[at])}) * (not (short or given[name]))
        doubt = f"Does {' or '.join(f'{code:g}' for code in unknown)} mean unknown?"
        entries[name] = replace(
            entry,
            type="number",
            missing=(*entry.missing, *unknown),
            center=float(center[at]) if entry.center is None else entry.center,
            spread=entry.spread or float(spread[at]),
            note=entry.note or doubt * bool(unknown),
        )
    return entries


def lacks_zero(center: Array | float, spread: Array | float) -> Array:
    """Whether these are measurements, such as cholesterol, for which 0 can only mean "unknown"."""
    return np.asarray((center > 3) & (center >= np.where(center > 10, 2, 4) * spread))

"""Numbers as people write them."""

import re
import unicodedata
from functools import lru_cache

MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "?", "-", "–", "."})
MARKS = ".,"

_NEGATIVE = re.compile(r"\(([^-+]+)\)|([^-+]+)-")
_PLAIN = r"[-+]?(?:\d+(?:{0}\d*)?|{0}\d+)(?:e[-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([ '’{1}])(?:\d{{2,3}}\1)*\d{{3}}(?:{0}\d*)?"
_FORMS = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(re.escape(mark), other), re.ASCII)
    for mark, other in (".,", ",.")
}
_TO_PYTHON = {
    ".": str.maketrans("", "", " '’,"),
    ",": str.maketrans(",", ".", " '’."),
}


def is_missing(text: str) -> bool:
    return text.casefold() in MISSING


@lru_cache(maxsize=1 << 16)
def readings(text: str) -> dict[str, float]:
    """What the text means under each decimal mark that allows it. "1,234" means two things."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").lower()
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2]).strip()
    return {
        mark: float(text.translate(_TO_PYTHON[mark]))
        for mark in MARKS
        if _FORMS[mark].fullmatch(text)
    }

"""The daemon's log, as lines for people or as JSON for programs."""

import datetime
import json
import logging
import time
from collections import Counter

from fedjury.node.runtime.text import printable

MAX_REPEATS = 10
MAX_LINES = 3000
"""In a minute: of one line, and in all. Peers can cause lines, and must not fill the disk so."""
MAX_CHARACTERS = 2000


class RateLimit(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._since = time.monotonic()
        self._seen: Counter[str] = Counter()
        self._left_out = 0

    def filter(self, record: logging.LogRecord) -> bool:
        message, note = record.getMessage()[:MAX_CHARACTERS], ""
        if time.monotonic() - self._since >= 60:
            note = f" ({self._left_out} lines before this were left out)" * bool(self._left_out)
            self._since, self._seen, self._left_out = time.monotonic(), Counter(), 0
        if self._seen[message] >= MAX_REPEATS or self._seen.total() >= MAX_LINES:
            self._left_out += 1
            return False
        self._seen[message] += 1
        record.msg, record.args = message + note, ()
        return True


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "member": getattr(record, "member", ""),
            "message": record.getMessage(),
        }
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        lines = ["{time} {level:7} {message}".format_map(fields), *trace.splitlines()]
        return "\n".join(map(printable, lines))


def log_to_stderr(as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    handler.addFilter(RateLimit())
    logging.raiseExceptions = False  # A log on a full disk has nowhere to report that.
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fedjury").setLevel(logging.INFO)

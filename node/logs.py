"""The daemon's log, as lines for people or as JSON for programs."""

import datetime
import json
import logging

from fedjury.node.text import printable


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
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fedjury").setLevel(logging.INFO)

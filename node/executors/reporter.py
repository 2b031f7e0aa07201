"""The worker's end of the pipe to its daemon, which also tells how the work is getting on."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import psutil

from fedjury.node.executors.frames import Result, Stage, frame

LOOK_SECONDS = 1.0
IDLE_SHARE = 0.005
"""Of one processor. Waiting for a GPU or for a slow disk takes more."""


class Reporter:
    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._stage: Stage = "working"
        self._is_busy = self._is_idle = False
        threading.Thread(target=self._watch, daemon=True).start()
        self._report()

    def _write(self, result: Result) -> None:
        self._pipe.write(frame(result))
        self._pipe.flush()

    def _report(self) -> None:
        self._write(Result(stage=self._stage, idle=self._is_idle))

    def tell(self, progress: str) -> None:
        with self._lock:
            self._write(Result(stage=self._stage, idle=self._is_idle, progress=progress))

    def begin(self) -> None:
        self._is_busy = True

    def answer(self, result: Result) -> None:
        with self._lock:
            self._is_busy = self._is_idle = False
            self._write(result)

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._enter("reading")
        try:
            yield
        finally:
            self._enter("working")

    def _enter(self, stage: Stage) -> None:
        with self._lock:
            self._stage, self._is_idle = stage, False
            self._report()

    def _watch(self) -> None:
        least, own, children = IDLE_SHARE * LOOK_SECONDS, 0.0, 0.0
        while True:
            time.sleep(LOOK_SECONDS)
            before, own = own, time.process_time() - time.thread_time()
            if is_idle := self._is_busy and own - before < least:
                before, children = children, _seconds_of_children()
                is_idle = abs(children - before) < least
            with self._lock:
                if self._is_busy and is_idle != self._is_idle:
                    self._is_idle = is_idle
                    self._report()


def _seconds_of_children() -> float:
    """Such as a DataLoader's, or a program that a learner runs."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds

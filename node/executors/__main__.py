"""The worker process. It holds no keys, and ends when its daemon does."""

import os
import queue
import signal
import threading
import traceback
from typing import BinaryIO, cast

from fedjury.node.executors.frames import Result, Start, body
from fedjury.node.executors.reporter import Reporter
from fedjury.node.runtime.memory import importing
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.work import Request, Train
from fedjury.roles import plugins, progress


def _listen(pipe: BinaryIO, inbox: queue.SimpleQueue[bytes]) -> None:
    for message in filter(None, map(body, pipe)):
        inbox.put(message)
    os._exit(0)  # Even in the middle of training, and even if the daemon was killed.


def _assist() -> None:
    """As one of torchrun's further processes. If it fails, torchrun ends them all."""
    from fedjury.node.executors.team import Team
    from fedjury.roles.worker import Worker

    team = Team()
    start = decode(Start, team.share())
    worker = Worker(start.setup, plugins.adversary(start.adversary))
    while True:
        worker.trainer.assist(decode(Train, team.share()))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever a workload prints must not land in the pipe.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if os.environ.get("TORCHELASTIC_RUN_ID") and os.environ["RANK"] != "0":
        _assist()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()

    # After the pipes: torch takes seconds, and may print.
    with importing():
        from fedjury.node.executors.team import Team
        from fedjury.roles.worker import Worker

    start = decode(Start, inbox.get())
    if team := Team() if start.processes > 1 else None:
        team.share(encode(start))
    worker = Worker(start.setup, plugins.adversary(start.adversary))
    reporter = Reporter(answers)
    worker.workspace.reading = reporter.reading
    progress.send_to(reporter.tell)
    while True:
        request = decode(cast(type[Request], Request), inbox.get())
        reporter.begin()
        # A private round draws its noise once, so it stays in one process.
        together = isinstance(request, Train) and not request.privacy_cost
        if team and together:
            team.share(encode(request))
        try:
            result = Result(encode(worker.handle(request)))
        except FedjuryError as error:
            result = Result(error=str(error), permanent=isinstance(error, PermanentError))
        except Exception as error:
            traceback.print_exc()
            result = Result(error=f"the workload failed with {error!r}; the log has the traceback")
        reporter.answer(result)
        if team and together and result.error:
            os._exit(1)  # The others may be waiting for a step that will never come.


if __name__ == "__main__":
    main()

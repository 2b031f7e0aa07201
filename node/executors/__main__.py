"""The worker process. It holds no keys, and ends when its daemon does."""

import os
import queue
import signal
import threading
import traceback
from typing import BinaryIO, cast

from fedjury.node.executors.frames import Result, Start, frame
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.work import Request
from fedjury.roles import plugins


def _listen(pipe: BinaryIO, inbox: queue.SimpleQueue[bytes]) -> None:
    while len(prefix := pipe.read(4)) == 4:
        inbox.put(pipe.read(int.from_bytes(prefix)))
    os._exit(0)  # Even in the middle of training, and even if the daemon was killed.


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever a workload prints must not land in the pipe.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()

    from fedjury.roles.worker import Worker  # After the pipes: torch takes seconds, and may print.

    start = decode(Start, inbox.get())
    worker = Worker(start.setup, plugins.adversary(start.adversary))
    while True:
        request = decode(cast(type[Request], Request), inbox.get())
        try:
            result = Result(encode(worker.handle(request)))
        except FedjuryError as error:
            result = Result(error=str(error), permanent=isinstance(error, PermanentError))
        except Exception as error:
            traceback.print_exc()
            result = Result(error=f"the workload failed with {error!r}; the log has the traceback")
        answers.write(frame(result))
        answers.flush()


if __name__ == "__main__":
    main()

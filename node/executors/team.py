"""The processes of one worker under torchrun. The first answers the daemon; all train."""

import os
from datetime import timedelta

import torch
from torch import distributed


class Team:
    def __init__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        distributed.init_process_group()
        # The others wait in this one for as long as there is nothing to train.
        self._control = distributed.new_group(backend="gloo", timeout=timedelta(days=365))

    def share(self, message: bytes = b"") -> bytes:
        """Every process gets the first one's message."""
        size = torch.tensor(len(message))
        distributed.broadcast(size, 0, self._control)
        content = torch.frombuffer(bytearray(message.ljust(int(size))), dtype=torch.uint8)
        distributed.broadcast(content, 0, self._control)
        return content.numpy().tobytes()

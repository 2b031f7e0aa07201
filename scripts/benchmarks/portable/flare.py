"""NVIDIA FLARE's FedAvg, without the waits and the saving that its recipes add.

As a program, with an admin's startup kit and a job's folder, it submits that job.
"""

import sys
from typing import Any

from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.fuel.flare_api.flare_api import new_secure_session

from .run_config import end_round, read_config, starting_weights


def _named(weights: list[Any]) -> dict[str, Any]:
    return {str(number): values for number, values in enumerate(weights)}


class Server(FedAvg):
    def __init__(self) -> None:
        run, model = read_config(), _named(starting_weights())
        super().__init__(
            num_clients=run.sites,
            num_rounds=run.rounds,
            model=FLModel(ParamsType.FULL, params=model),
            persistor_id="",
            task_check_period=0.01,
            memory_gc_rounds=0,
        )

    def save_model(self, model: FLModel) -> None:
        end_round(self._received_count)


class Client(Executor):
    """The Client API would poll twice a second."""

    def __init__(self) -> None:
        from .learner import Learner  # The server has no use for torch.

        super().__init__()
        self._learner = Learner(0)

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        given = FLModelUtils.from_shareable(shareable).params
        weights, _ = self._learner.fit([given[str(number)] for number in range(len(given))])
        return FLModelUtils.to_shareable(FLModel(ParamsType.FULL, params=_named(weights)))


if __name__ == "__main__":
    new_secure_session("admin@bench.invalid", sys.argv[1], timeout=120).submit_job(sys.argv[2])

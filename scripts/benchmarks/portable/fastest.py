"""Flower's fastest mode: `start_server`, with clients that live as long as the run.

The arguments are the server's address and, for a client, its number.
"""

import sys
from functools import cached_property
from typing import Any

from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from .run_config import RunConfig, Weights, end_round, folder, read_config, starting_weights


class Strategy(FedAvg):
    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        aggregated = super().aggregate_fit(server_round, results, failures)
        self.trained = len(results)
        if not self.fraction_evaluate:
            end_round(self.trained)
        return aggregated

    def aggregate_evaluate(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        aggregated = super().aggregate_evaluate(server_round, results, failures)
        correct = sum(result.metrics["accuracy"] * result.num_examples for _, result in results)
        examples = sum(result.num_examples for _, result in results)
        end_round(min(self.trained, len(results)), correct / examples)
        return aggregated


def fed_avg(run: RunConfig) -> Strategy:
    return Strategy(
        fraction_evaluate=0.0 if run.dummy_bytes else 1.0,
        min_fit_clients=run.sites,
        min_evaluate_clients=run.sites,
        min_available_clients=run.sites,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(starting_weights()),
    )


class Client(NumPyClient):
    def __init__(self, site: int) -> None:
        self._site = site

    @cached_property
    def _learner(self) -> Any:
        from .learner import Learner  # Neither the server nor SecAgg+'s other steps need torch.

        return Learner(self._site)

    def fit(self, parameters: Weights, config: object) -> tuple[Weights, int, dict[str, float]]:
        weights, examples = self._learner.fit(parameters)
        return weights, examples, {}

    def evaluate(self, parameters: Weights, config: object) -> tuple[float, int, dict[str, float]]:
        loss, examples, accuracy = self._learner.test(parameters)
        return loss, examples, {"accuracy": accuracy}


def main(address: str, site: str = "") -> None:
    run = read_config()
    authority, certificate, key = (
        (folder() / name).read_bytes() for name in ("ca.pem", "server.pem", "server.key")
    )
    if site:
        client = Client(int(site)).to_client()
        start_client(server_address=address, client=client, root_certificates=authority)
        return
    start_server(
        server_address=address,
        config=ServerConfig(num_rounds=run.rounds),
        strategy=fed_avg(run),
        certificates=(authority, certificate, key),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

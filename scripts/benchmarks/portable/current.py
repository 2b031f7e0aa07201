"""Flower's current mode: a ServerApp and a ClientApp, for a SuperLink and its SuperNodes."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from .run_config import end_round, read_config, starting_weights

server = ServerApp()
client = ClientApp()


class Strategy(FedAvg):
    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        good = [reply for reply in replies if not reply.has_error()]
        aggregated = super().aggregate_train(server_round, good)
        self.trained = len(good)
        if not self.fraction_evaluate:
            end_round(self.trained)
        return aggregated

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> Any:
        good = [reply for reply in replies if not reply.has_error()]
        metrics = super().aggregate_evaluate(server_round, good)
        if self.fraction_evaluate:
            end_round(min(self.trained, len(good)), metrics["accuracy"] if good else None)
        return metrics


@server.main()
def serve(grid: Grid, context: Context) -> None:
    run = read_config()
    strategy = Strategy(
        fraction_evaluate=0.0 if run.dummy_bytes else 1.0,
        min_train_nodes=run.sites,
        min_evaluate_nodes=run.sites,
        min_available_nodes=run.sites,
    )
    strategy.start(grid, ArrayRecord(starting_weights()), num_rounds=run.rounds)


@client.train()
def train(message: Message, context: Context) -> Message:
    from .learner import Learner  # The server has no use for torch.

    learner = Learner(context.node_config["site"])
    weights, examples = learner.fit(message.content["arrays"].to_numpy_ndarrays())
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": examples})}
    return Message(RecordDict(content), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    from .learner import Learner  # As above.

    learner = Learner(context.node_config["site"])
    loss, examples, accuracy = learner.test(message.content["arrays"].to_numpy_ndarrays())
    metrics = MetricRecord({"loss": loss, "accuracy": accuracy, "num-examples": examples})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)

"""Flower's SecAgg+, which runs only under a SuperLink. Each client masks with all the others."""

from typing import Any

from flwr.app import Context
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from .fastest import Client, fed_avg
from .run_config import read_config


def _client(context: Context) -> Any:
    return Client(context.node_config["site"]).to_client()


server = ServerApp()
client = ClientApp(_client, mods=[secaggplus_mod])


@server.main()
def serve(grid: Grid, context: Context) -> None:
    run = read_config()
    legacy = LegacyContext(context, ServerConfig(num_rounds=run.rounds), fed_avg(run))
    secure = SecAggPlusWorkflow(run.sites, run.sites // 2 + 1, max_weight=1)
    DefaultWorkflow(fit_workflow=secure)(grid, legacy)

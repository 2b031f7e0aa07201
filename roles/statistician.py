"""A site's part in a job that only pools statistics."""

import msgspec
from msgspec.structs import replace

from fedjury.protocol import work
from fedjury.protocol.errors import PermanentError
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.workloads import catalogue
from fedjury.roles.workloads.classifier import statistics
from fedjury.roles.workloads.classifier.workload import Classifier


def handle(workspace: Workspace, request: work.Request) -> work.Answer:
    """Raises FedjuryError."""
    spec = request.workload
    if spec.name != "classifier":
        raise PermanentError("statistics are pooled only for the built-in classifier's data")
    settings = catalogue.configure(Classifier, spec.settings).settings
    if isinstance(request, work.Prepare):
        path = workspace.path(spec.data) if spec.data in workspace.config.data else None
        settings = statistics.drafted(settings, path)
        length = statistics.Layout(settings).length
        whole = replace(spec, settings=msgspec.to_builtins(settings), statistics=length)
        return work.Prepared(whole, bytes(32), 0)
    if statistics.Layout(settings).length != spec.statistics:
        raise PermanentError("the job counts otherwise than this version of fedjury; upgrade")
    match request:
        case work.CheckData():
            return work.DataChecked(statistics.count_patients(settings, workspace.path(spec.data)))
        case work.CountClasses():
            vector = statistics.contribution(
                settings,
                workspace.path(spec.data),
                request.seat,
                workspace.config.min_patients,
                workspace.gate,
                request.privacy_cost,
            )
            return work.Counted(tuple(vector.tolist()))
    raise PermanentError("a job that pools statistics has no model")

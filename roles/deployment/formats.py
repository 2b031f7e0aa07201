"""A job's model in other programs' formats. Only the safetensors export can be traced."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tuning import PLAIN, Tuning
from fedjury.roles.data.examples import Example, Reference
from fedjury.roles.data.items import fetch
from fedjury.roles.deployment.tuning import answers, restore
from fedjury.roles.pytorch.evaluator import forward_of
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier.workload import Classifier
from fedjury.roles.workloads.pretrained.workload import Pretrained


def _restored(
    workspace: Workspace,
    job: bytes,
    spec: WorkloadSpec,
    model: bytes,
    out: Path,
    tuning: Tuning = PLAIN,
) -> tuple[Workload, nn.Module]:
    if not out.parent.is_dir():
        raise FedjuryError(f"cannot write {out}; give a name in a folder that exists")
    workload = workspace.workload(spec)
    network = workspace.network(workload)
    restore(workspace, network, job, model, tuning)
    return workload, network.module.cpu().eval()


def to_transformers(
    config: WorkerConfig,
    job: bytes,
    spec: WorkloadSpec,
    model: bytes,
    out: Path,
    tuning: Tuning = PLAIN,
) -> None:
    """Write a new folder that `from_pretrained` loads. Raises FedjuryError."""
    workload, module = _restored(Workspace(config), job, spec, model, out, tuning)
    if not isinstance(workload, Pretrained):
        raise FedjuryError('only a job with model = "hf:NAME" has that format; choose another')
    if tuning.rereads_logits:
        raise FedjuryError("that format cannot hold an adaptation or a threshold; add --shared")
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        workload.save_for_transformers(module, folder := Path(scratch, "model"))
        folder.replace(out)


class _WithInputs(nn.Module):
    def __init__(self, workload: Workload, module: nn.Module, tuning: Tuning) -> None:
        super().__init__()
        self.module, self._workload, self._tuning = module, workload, tuning
        if isinstance(workload, Pretrained):
            self.backbone = workload.backbone.body.cpu()

    def forward(self, x: torch.Tensor) -> Any:
        if isinstance(self._workload, Pretrained) and not self._workload.settings.lora:
            x = self._workload.backbone.features(x)
        outputs = forward_of(self._workload, self.module)(self._workload.inputs(x))
        tuned = self._tuning.rereads_logits
        return answers(outputs, self._tuning, self._workload.classes) if tuned else outputs


def _blank_batch(workspace: Workspace, workload: Workload, spec: WorkloadSpec) -> torch.Tensor:
    """Zeros, so that no example can end up in the file."""
    if isinstance(workload, Pretrained):
        return workload.blank_batch()
    if type(workload).read is Classifier.read:
        return torch.zeros(2, *workload.settings.shape)
    x = next(e for e in workload.read(workspace.path(spec.data)) if isinstance(e, Example)).x
    x = np.asarray(fetch(x).x if isinstance(x, Reference) else x)
    return torch.from_numpy(np.zeros((2, *x.shape), x.dtype))


def to_onnx(
    config: WorkerConfig,
    job: bytes,
    spec: WorkloadSpec,
    model: bytes,
    out: Path,
    tuning: Tuning = PLAIN,
) -> None:
    """Its input is a batch as the workload reads it, before scaling. Raises FedjuryError."""
    workspace = Workspace(config)
    workload, module = _restored(workspace, job, spec, model, out, tuning)
    if not importlib.util.find_spec("onnxscript"):
        raise FedjuryError("ONNX needs onnxscript; in fedjury's folder, run: pip install '.[onnx]'")
    try:
        program = torch.onnx.export(
            _WithInputs(workload, module, tuning).eval(),
            (_blank_batch(workspace, workload, spec),),
            input_names=["x"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    except (RuntimeError, TypeError) as error:
        said = " ".join(str(error.__cause__ or error).split())[:200]
        raise FedjuryError(f"torch cannot write this model as ONNX: {said}") from error
    assert program
    program.save(out)

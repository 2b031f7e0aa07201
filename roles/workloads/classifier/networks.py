"""The classifier's models."""

import importlib
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.workloads.classifier.wavelets import Wavelets


class MaxPool2d(nn.MaxPool2d):
    """Over 2 by 2. torch's own also finds where each maximum lies, which only training needs."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            return nn.functional.max_pool2d(x, 2)
        rows = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class LeNet(nn.Sequential):
    """Its layers are too narrow to fill a CPU's vectors, so several models are tested as one."""

    PIXELS = 25_000
    """So many at a time keep the activations of eight models in the processor's cache."""

    def side_by_side(self, states: Mapping[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        layers = list(self.named_children())
        flatten = [type(layer) for _, layer in layers].index(nn.Flatten)
        count = len(states["head.bias"])

        def features(x: torch.Tensor) -> torch.Tensor:
            # The models share the first layer's input; after it, each has its own channels.
            x, groups = x.clone(memory_format=torch.channels_last), 1
            for name, layer in layers[:flatten]:
                if isinstance(layer, nn.Conv2d):
                    weight, bias = (states[f"{name}.{k}"].flatten(0, 1) for k in ("weight", "bias"))
                    x, groups = torch.conv2d(x, weight, bias, 1, layer.padding, 1, groups), count
                else:
                    x = layer(x)
            return x.reshape(len(x), count, -1)

        parts = torch.split(x, max(1, self.PIXELS // math.prod(x.shape[2:])))
        x = torch.cat([features(part) for part in parts]).transpose(0, 1)
        for name, layer in layers[flatten + 1 :]:
            if isinstance(layer, nn.Linear):
                x = torch.baddbmm(states[f"{name}.bias"][:, None], x, states[f"{name}.weight"].mT)
            else:
                x = layer(x)
        return x


def _dense(features: int, widths: Sequence[int], classes: int) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
    for number, width in enumerate(widths, 1):
        layers[f"dense{number}"] = nn.Linear(features, width)
        layers[f"dense{number}_relu"] = nn.ReLU()
        features = width
    return layers | {"head": nn.Linear(features, classes)}


def _need_images(name: str, shape: Sequence[int]) -> None:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise FedjuryError(
            f'the model "{name}" needs images, not inputs of the shape {list(shape)}; choose "mlp"'
        )


def with_head(name: str, features: nn.Module, width: int, classes: int) -> nn.Sequential:
    """It starts from zero: with one layer, random weights are only noise to unlearn."""
    head = nn.Linear(width, classes)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(OrderedDict({name: features, "head": head}))


def linear(shape: Sequence[int], classes: int) -> nn.Sequential:
    return with_head("flatten", nn.Flatten(), math.prod(shape), classes)


def wavelets(shape: Sequence[int], classes: int) -> nn.Sequential:
    _need_images("wavelets", shape)
    features = Wavelets(shape)
    return with_head("wavelets", features, features.width, classes)


def mlp(shape: Sequence[int], hidden: Sequence[int], classes: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(_dense(math.prod(shape), hidden, classes)))


def cnn(shape: Sequence[int], classes: int) -> LeNet:
    """Two convolutions and three dense layers."""
    _need_images("cnn", shape)
    channels, height, width = shape
    padding = 2 if min(height, width) < 16 else 0
    layers: dict[str, nn.Module] = {}
    for number, filters in enumerate((6, 16), 1):
        layers[f"conv{number}"] = nn.Conv2d(channels, filters, 5, padding=padding)
        # Pooling first gives the same result for a quarter of the ReLU's work.
        layers[f"conv{number}_pool"] = MaxPool2d(2)
        layers[f"conv{number}_relu"] = nn.ReLU()
        channels = filters
        height, width = ((side + 2 * padding - 4) // 2 for side in (height, width))
    return LeNet(OrderedDict(layers | _dense(channels * height * width, (120, 84), classes)))


def from_timm(name: str, shape: Sequence[int], classes: int) -> nn.Module:
    """With random weights: a job must not make a site download or open anything."""
    try:
        timm = importlib.import_module("timm")
    except ImportError as error:
        raise FedjuryError(
            f"the model {name!r} needs timm; in fedjury's folder, run: pip install '.[timm]'"
        ) from error
    if name not in timm.list_models():
        raise FedjuryError(f"timm has no model {name!r}; choose one from timm.list_models()")
    if len(shape) != 3:
        raise FedjuryError(f'the model {name!r} needs images; choose "mlp"')
    model: nn.Module = timm.create_model(name, num_classes=classes, in_chans=shape[0])
    return model

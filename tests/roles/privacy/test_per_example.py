import copy

import numpy as np
import opacus
import pytest
import torch
from torch import nn

from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.frozen_features import FrozenFeatures
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.per_example import factored_gradients, gradients, measurements
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.workload import Classifier


def classifier(model, shape=(3, 16, 21), frozen=()):
    torch.manual_seed(0)
    settings = ClassifierSettings(
        model=model, hidden=(7, 5), classes=3, shape=shape, center=(1.0,), spread=(2.0,)
    )
    workload = Classifier(settings)
    network = Network(workload.model(), torch.device("cpu"), frozen)
    torch.nn.init.normal_(network.module.head.weight, std=0.1)
    return workload, network, torch.randn(6, *shape).numpy(), np.arange(6) % 3


def by_opacus(workload, network, x, y):
    module = opacus.GradSampleModule(copy.deepcopy(network.module))
    workload.loss(module(workload.inputs(torch.from_numpy(x))), torch.from_numpy(y)).backward()
    return torch.cat([p.grad_sample.flatten(1) for p in module.parameters() if p.requires_grad], 1)


def written_out(factored):
    rows = [(left[:, :, None] * right[:, None]).flatten(1) for left, right in factored.pairs]
    return torch.cat(rows, 1)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("model", "frozen"),
    [("linear", []), ("wavelets", []), ("mlp", ["dense2.bias"]), ("cnn", []), ("cnn", ["conv*"])],
)
def test_gradients_are_those_of_opacus(model, frozen):
    parts = classifier(model, frozen=frozen)
    expected = by_opacus(*parts)
    torch.testing.assert_close(gradients(*parts), expected)
    factored = factored_gradients(*parts)
    torch.testing.assert_close(written_out(factored), expected)
    torch.testing.assert_close(factored.lengths(), expected.norm(dim=1))


class Centred(nn.ReLU):
    def forward(self, x):
        return (x - x.mean()).view(len(x), -1)


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 3), groups=2), nn.Flatten()],
        lambda: [nn.Conv2d(4, 2, 4, padding="same", padding_mode="reflect"), nn.Flatten()],
        lambda: [nn.AvgPool2d(2), nn.Conv2d(4, 2, 3, bias=False), nn.ELU(inplace=True), Centred()],
    ],
)
def test_convolutions_give_each_example_what_it_would_get_alone(middle):
    workload, _, x, y = classifier("linear")
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), *middle())
    module.append(nn.Linear(module(torch.zeros(1, *x.shape[1:])).numel(), 3))
    network, rows, outputs = Network(module, torch.device("cpu"), ()), [], []
    for one, label in zip(torch.from_numpy(x), torch.from_numpy(y), strict=True):
        outputs.append(module(workload.inputs(one[None])))
        each = torch.autograd.grad(workload.loss(outputs[-1], label[None]), [*module.parameters()])
        rows.append(torch.cat([gradient.flatten() for gradient in each]))
    found = written_out(factored_gradients(workload, network, x, y))
    torch.testing.assert_close(found, torch.stack(rows))
    found = measurements(workload, network, lambda z, _: z[0], x, y)
    torch.testing.assert_close(found, torch.cat(outputs))


def test_a_convolution_never_takes_examples_for_channels():
    workload, _, x, y = classifier("linear", (5, 5))
    module = nn.Sequential(nn.Conv2d(len(x), len(x), 3), nn.Flatten(), nn.Linear(9, 3))
    network = Network(module, torch.device("cpu"), ())
    with pytest.raises(RuntimeError, match="not one image"):
        factored_gradients(workload, network, x, y)
    with pytest.raises(RuntimeError, match="channels"):
        measurements(workload, network, lambda z, _: z[0], x, y)


def test_an_image_that_overflows_changes_no_other_patients_gradient():
    workload, network, x, y = classifier("cnn")
    vars(workload)["inputs"], x[2] = torch.clone, np.inf

    def total(rows):
        at = (workload, network)
        return Gate().noisy_sum(
            lambda k: gradients(*at, x[rows[k]], y[rows[k]]),
            rows,
            sum(p.numel() for p in network.module.parameters()),
            1e30,
            lambda k: factored_gradients(*at, x[rows[k]], y[rows[k]]),
        )

    torch.testing.assert_close(
        total(np.arange(6)).float(), total(np.array([0, 1, 3, 4, 5])).float()
    )


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 8, 8), (3, 5, 70), (2, 33, 9), (1, 224, 224)])
def test_frozen_features_are_computed_once_and_again_for_other_weights(shape):
    workload, network, x, y = classifier("wavelets", shape)
    x[0] = 0  # A blank image has no edges to scale.
    features = FrozenFeatures(Dataset(x, y, *[np.arange(6)] * 7))
    seen = []
    for factor in (1, 1, 2):
        network.module.wavelets.filters[0] *= factor
        rest, head, data = features.skip(workload, network)
        assert [name for name, _ in head.module.named_children()] == ["head"]
        torch.testing.assert_close(
            gradients(rest, head, data.x, y),
            gradients(workload, network, x, y),
            atol=1e-3,
            rtol=1e-3,
        )
        seen.append(data.x)
    assert (seen[0] is seen[1], seen[1] is seen[2]) == (True, False)


def test_dropout_among_frozen_layers_still_drops():
    workload, _, x, y = classifier("linear", (4,))
    layers = torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 3)
    network = Network(torch.nn.Sequential(*layers), torch.device("cpu"), ["0.*"])
    _, rest, _ = FrozenFeatures(Dataset(x, y, *[np.arange(6)] * 7)).skip(workload, network)
    assert tuple(rest.module) == layers[1:]

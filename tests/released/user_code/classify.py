import json
from collections import OrderedDict

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn


def classify(path, x):
    with safe_open(path, "pt") as file:
        classes, steps = (json.loads(file.metadata()[key]) for key in ("classes", "preprocessing"))
    layers = OrderedDict(
        dense1=nn.LazyLinear(256), relu=nn.ReLU(), head=nn.Linear(256, len(classes))
    )
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(path))
    x = (x - torch.tensor(steps["center"])) / torch.tensor(steps["spread"])
    return [classes[k] for k in model(x.nan_to_num().clamp(-10, 10).flatten(1)).argmax(1)]

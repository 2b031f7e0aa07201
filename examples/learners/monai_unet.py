"""A MONAI U-Net on NIfTI volumes of any sizes. A site's folder has images/ and masks/."""

import torch
from monai import transforms
from monai.data import CacheDataset
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from fedjury.roles.learner import Example, Learner, Metric

KEYS, PATCH = ("image", "mask"), (16, 16, 16)


class Lesions(Learner):
    metrics = (Metric("dice", 1000, 1000, True), Metric("loss", 1000, 1000, False))

    def model(self):
        return UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)

    def data(self, path):
        images = sorted((path / "images").glob("*.nii*"))
        files = [{"image": image, "mask": path / "masks" / image.name} for image in images]
        load = transforms.LoadImaged(KEYS, ensure_channel_first=True)
        scale = transforms.NormalizeIntensityd("image")
        return CacheDataset(files, transforms.Compose([load, scale]), progress=False)

    def example(self, item):
        return Example(item["image"], item["mask"])

    def fit(self, model, data, round):
        optimizer, loss = torch.optim.Adam(model.parameters(), 0.01), DiceCELoss(sigmoid=True)
        if round.state:
            optimizer.load_state_dict(round.state)
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - (round.number - 1) / round.rounds)
        crop, device = transforms.RandSpatialCropd(KEYS, PATCH), next(model.parameters()).device
        crop.set_random_state(round.seed % 2**32)
        for _ in range(self.settings.epochs):
            for batch in torch.randperm(len(data)).split(4):
                crops = [crop(data[index]) for index in batch.tolist()]
                x, y = (torch.stack([own[key].as_tensor() for own in crops]) for key in KEYS)
                optimizer.zero_grad()
                loss(model(x.to(device)), y.to(device)).backward()
                optimizer.step()
        round.state.update(optimizer.state_dict())

    def infer(self, model, inputs):
        return sliding_window_inference(inputs, PATCH, 8, model)

    def measure(self, outputs, y):
        def dice(found):
            return (2 * (found * y).flatten(1).sum(1) + 1) / ((found + y).flatten(1).sum(1) + 1)

        return dice((outputs > 0).float()), 1 - dice(outputs.sigmoid())

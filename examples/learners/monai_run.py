"""Train the U-Net at four sites, and on their pooled volumes. The volumes are made up."""

import asyncio
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from fedjury.node.harness import Site, in_memory

OWN = {"lesions": f"{Path(__file__).with_name('monai_unet.py')}:Lesions"}


def make_volumes(folder, site, count=24):
    """Each has a bright ellipsoid in noise. The contrast differs by site."""
    random = np.random.default_rng(site)
    for number in range(count):
        shape = random.integers(16, 25, 3)
        middle, radii = shape * random.uniform(0.35, 0.65, 3), random.uniform(3, 6, 3)
        mask = np.square((np.moveaxis(np.indices(shape), 0, -1) - middle) / radii).sum(-1) < 1
        image = mask * (1.2 + 0.2 * site) + random.normal(0, 1, shape)
        for name, voxels in (("images", image), ("masks", mask)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            volume = nibabel.Nifti1Image(np.float32(voxels), np.eye(4))
            volume.to_filename(folder / name / f"{site}-{number}.nii.gz")
    return folder


async def dice(paths):
    """A volume's side of the split follows from its content, so every run tests the same ones."""
    async with in_memory([Site(path, workloads=OWN) for path in paths]) as federation:
        settings = {"epochs": 4, "test_fraction": 0.25, "min_test_examples": 1}
        job = {"workload": "lesions", "rounds": 10, "privacy": "open", "settings": settings}
        await federation.run(**job, testing=False)
        tested = await federation.run(**job | {"rounds": 0, "start": "job"})
    return tested.final_test.quality["dice"].value


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        apart = [make_volumes(Path(temporary, str(site)), site) for site in range(4)]
        pooled = [make_volumes(Path(temporary, "all"), site) for site in range(4)][:1]
        for name, paths in (("federated", apart), ("central", pooled)):
            print(f"{name}: Dice {asyncio.run(dice(paths)):.3f}", flush=True)

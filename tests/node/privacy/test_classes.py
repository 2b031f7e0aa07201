"""The fair sampler and the figures by class, in a private job."""

import numpy as np
import pytest

from fedjury.node.harness import Site, in_memory
from fedjury.protocol.privacy.budget import Budget, site_cost


def rare_class_sites(folder):
    random = np.random.default_rng(0)
    for site in range(3):
        y = (np.arange(1500) % 12 == 0).astype(int)
        np.savez(folder / f"{site}.npz", x=random.normal(size=(1500, 4)) + 0.8 * y[:, None], y=y)
    return [Site(folder / f"{site}.npz") for site in range(3)]


async def test_balancing_by_noisy_counts_finds_the_rare_class(tmp_path):
    settings = {"classes": 2, "shape": [4], "center": [0], "spread": [1]}
    recalls = []
    for balance in (False, True):
        async with in_memory(rare_class_sites(tmp_path)) as federation:
            job = await federation.submit(
                rounds=2, figures=True, settings=settings | {"balance": balance}
            )
            figures = (await federation.conclude(job)).final_figures
            counts = federation.nodes["site-1"].store.item(job.id, "class counts", tuple[int, ...])
        assert np.sum(figures.confusion) == pytest.approx(900, rel=0.1)
        assert figures.mean_auc == pytest.approx(0.87, abs=0.15)
        assert site_cost(job, "site-1") == pytest.approx(job.privacy_cost)
        recalls.append(figures.recall[1])
    assert Budget.of(job).class_counts > 0
    assert counts == pytest.approx((3300, 300), rel=0.15)
    assert recalls[0] < 0.4
    assert recalls[1] > 0.65

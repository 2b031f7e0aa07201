import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.work import CountClasses, Summarise
from fedjury.roles.pytorch.training import draw
from fedjury.roles.workloads.classifier import summary
from fedjury.roles.workloads.classifier.sampler import MAX_RATIO, class_weights, loss_weights
from tests.roles.sites import JOB, Sites


def test_the_weights_are_the_papers():
    weights = class_weights([2541, 900, 1540, 324])
    assert weights == pytest.approx([2.0878, 5.894, 3.445, 16.373], abs=5e-4)


@pytest.mark.parametrize("counts", [[0, 0], [0, 500], [2**63, 1], [-5, 900]])
def test_weights_are_clamped_whatever_the_counts(counts):
    weights = class_weights(counts)
    assert 0 < weights.max() <= MAX_RATIO * weights.min() * (1 + 1e-9)


def test_the_tested_loss_gives_each_class_that_a_site_holds_an_equal_share():
    counts = np.array([90, 0, 10])
    assert loss_weights(counts.tolist()) * counts == pytest.approx([50, 0, 50])


def test_an_epoch_draws_the_classes_equally():
    y = np.repeat([0, 1, 2], [9000, 2500, 500])
    drawn = draw(len(y), class_weights([9000, 2500, 500])[y], np.random.default_rng(0))
    assert np.bincount(y[drawn]) == pytest.approx([4000] * 3, rel=0.05)


def pooled(sites, request):
    return np.sum([worker.handle(request).values for worker in sites.workers], axis=0).tolist()


def test_the_sampler_finds_the_rare_class_and_testing_rewards_it(tmp_path):
    random, paths = np.random.default_rng(0), [tmp_path / f"{site}.npz" for site in range(3)]
    y = (np.arange(1000) < 50).astype(int)
    for path in paths:
        np.savez(path, x=random.normal(size=(1000, 2)) + y[:, None], y=y)
    plain, fair = (Sites(tmp_path, paths, {"balance": on, "epochs": 1}) for on in (False, True))
    assert fair.workers[0].workspace.load(fair.spec, JOB).workload.wants_class_counts
    assert (fair.spec.classes, fair.spec.wants_class_counts) == (("0", "1"), True)
    assert not plain.spec.wants_class_counts
    with pytest.raises(FedjuryError, match="class_counts"):
        fair.run()
    counts = pooled(fair, CountClasses(JOB, fair.spec))
    assert counts == [2850, 150]
    plain.run(2)
    fair.run(2, class_counts=counts)
    without, sampled = (
        summary.summarise(pooled(sites, Summarise(JOB, sites.spec, sites.model)), 2)
        for sites in (plain, fair)
    )
    assert sampled.recall[1] > without.recall[1] + 0.4

    fair_loss = fair.quality(1)
    fair.model = plain.model
    assert fair_loss < fair.quality(1)


def test_counts_given_in_the_job_do_what_pooled_ones_do(tmp_path):
    path, y = tmp_path / "a.npz", np.arange(100) < 20
    np.savez(path, x=np.arange(100.0), y=np.where(y, "rare", "usual"))
    given = Sites(tmp_path, [path], {"balance": True, "class_counts": {"Usual": 9, "rare": 1}})
    told = Sites(tmp_path, [path], {"balance": True})
    assert given.run()[0].model == told.run(class_counts=(1, 9))[0].model


def test_summed_counts_give_scikit_learns_figures():
    random = np.random.default_rng(0)
    y = random.choice(3, 3000, p=[0.7, 0.25, 0.05])
    scores = softmax(2 * random.normal(size=(3000, 3)) + 3 * np.eye(3)[y], axis=1)
    total = summary.count(scores[:1000], y[:1000]) + summary.count(scores[1000:], y[1000:])
    found, answers = summary.summarise(total.tolist(), 3), scores.argmax(1)
    assert np.array_equal(found.confusion, metrics.confusion_matrix(y, answers))
    assert found.recall == pytest.approx(metrics.recall_score(y, answers, average=None))
    assert found.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, answers))
    auc = metrics.roc_auc_score(y, scores, multi_class="ovr")
    assert found.mean_auc == pytest.approx(auc, abs=0.002)


def test_a_class_without_examples_has_no_figure():
    found = summary.summarise(summary.count(np.eye(2)[[0, 0]], np.array([0, 0])).tolist(), 2)
    assert (found.recall, found.balanced_accuracy, found.mean_auc) == ((1, None), 1, None)
    with pytest.raises(InvalidError):
        summary.summarise([1, 2, 3], 2)

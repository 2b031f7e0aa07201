import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tuning import Adaptation, Tuning
from fedjury.roles.deployment.formats import to_onnx
from fedjury.roles.deployment.predict import predict
from tests.roles import awkward
from tests.roles.sites import JOB, Sites


def test_onnx_gives_predicts_answers_from_unscaled_inputs(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    sites.run()
    x = np.load(paths[1])["x"][:5].astype(np.float32)
    x[0, 20] = np.nan
    np.savez(tmp_path / "new.npz", x=x)
    chosen = sites.configs[0], JOB, sites.spec, sites.model
    to_onnx(*chosen, tmp_path / "model.onnx")
    (logits,) = ReferenceEvaluator(str(tmp_path / "model.onnx")).run(None, {"x": x})
    expected = [row["p(7)"] for row in predict(*chosen, [tmp_path / "new.npz"])]
    assert softmax(logits, 1)[:, 7] == pytest.approx(expected, abs=1e-5)

    tuning = Tuning(Adaptation(0.5, (*range(10),), (1,) * 10), "7", 0.001)
    to_onnx(*chosen, tmp_path / "tuned.onnx", tuning)
    chances, given = ReferenceEvaluator(str(tmp_path / "tuned.onnx")).run(None, {"x": x})
    rows = predict(*chosen, [tmp_path / "new.npz"], tuning)
    assert chances[:, 7] == pytest.approx([row["p(7)"] for row in rows], abs=1e-5)
    assert list(map(str, given)) == [row["prediction"] for row in rows]


def test_a_model_that_torch_cannot_export_is_named_as_such(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=f"{awkward.__file__}:Branching")
    with pytest.raises(FedjuryError, match="torch cannot write this model as ONNX"):
        to_onnx(sites.configs[0], JOB, sites.spec, sites.model, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()

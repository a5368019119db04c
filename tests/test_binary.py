"""A head with one logit is a classifier of two classes throughout."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_folder, points
from sklearn.metrics import f1_score
from torch import nn

import imgtoolkit as itk

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot describe")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = noisy_folder(tmp_path_factory.mktemp("photos"), 30)
    return itk.ImageData.from_folder(root, size=12, batch_size=8, classes=["red", "blue"])


def binary(*last):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)]
    return nn.Sequential(*layers, *last)


def first_column(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs[:, 0], targets.float())


@pytest.mark.parametrize(
    ("loss", "last", "file"),
    [
        (None, (), "m.onnx"),
        (first_column, (), "m.safetensors"),
        (nn.BCEWithLogitsLoss(), (), "m.safetensors"),
        (nn.BCEWithLogitsLoss(), (nn.Flatten(0),), "m.safetensors"),
    ],
)
def test_scores_predictions_and_exports_are_those_of_a_sigmoid(data, loss, last, file, tmp_path):
    metrics = {"accuracy": "accuracy", "f1": "f1_macro", "raw": lambda z, _: z.mean()}
    options = {"loss": loss, "metrics": metrics, "precision": "fp32", "run_dir": tmp_path / "run"}
    learn = itk.Learner(model := binary(*last), data, optimizer="adamw", progress=False, **options)
    learn.fit(3, 0.05)
    x, y = map(torch.cat, zip(*data.valid, strict=True))
    z, scores = model(x).detach().flatten(), learn.evaluate()
    assert scores["accuracy"] == ((z > 0) == y).float().mean() > 0.9
    assert scores["f1"] == pytest.approx(f1_score(y, z > 0, average="macro"))
    assert scores["raw"] == pytest.approx(z.mean().item(), abs=1e-4)
    assert loss is None or scores["loss"] == pytest.approx(
        first_column(z[:, None], y).item(), abs=1e-4
    )
    torch.testing.assert_close(learn.predict().probabilities[:, 1].float(), z.sigmoid())

    shipped = itk.load_classifier(learn.export(tmp_path / file), binary(*last) if loss else None)
    np.testing.assert_allclose(
        shipped.probabilities(data.valid.paths)["blue"], z.sigmoid(), atol=0.01
    )
    assert (
        itk.explain(learn, data.valid.paths).labels == learn.predict().frame["predicted"].tolist()
    )
    assert not len(learn.check().frame) and "blue" in learn.report(tmp_path / "r.html").read_text()


def test_a_solved_head_keeps_its_one_output(data):
    learn = itk.Learner(model := binary(), data, loss=first_column, progress=False)
    for _ in range(2):
        assert learn.fit_head().frame["accuracy"].iloc[-1] == learn.evaluate()["accuracy"] > 0.9
    assert model[-1].weight.shape == (1, 4)


def test_bare_loaders_grades_and_a_sigmoid(data):
    two, grades = ((points(256, classes=n), points(99, classes=n)) for n in (2, 3))
    learn = itk.Learner(nn.Linear(8, 1), two, optimizer="adamw", progress=False)
    assert learn.fit(3, 0.1).frame["accuracy"].iloc[-1] > 0.9
    graded = itk.Learner(nn.Linear(8, 1), grades, loss=lambda z, y: (z[:, 0] - y).square().mean())
    assert "accuracy" not in graded.evaluate()
    with pytest.raises(ValueError, match="Take the sigmoid out"):
        itk.Learner(binary(nn.Sigmoid()), data).fit(1)

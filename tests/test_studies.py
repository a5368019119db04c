"""Each variant gets its own rate, lengths share a trunk, and the result is fit for print."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import point_learner, points, same_weights, tiny_cnn
from torch import nn

import imgtoolkit as itk


class Counted:
    """A loss that counts the training steps of each seed."""

    def __init__(self):
        self.steps = []

    def of(self, seed):
        def loss(outputs, targets):
            if outputs.requires_grad and len(targets) > 2:
                self.steps.append(seed)
            return nn.functional.cross_entropy(outputs, targets)

        return loss


def scaled(factor, counted=None):
    """Plain SGD on a loss times `factor`: the same learner, at 1 / `factor` of the rate."""

    def make(seed):
        inner = counted.of(seed) if counted else nn.functional.cross_entropy
        data, optimizer = (points(256), points(500)), torch.optim.SGD
        return point_learner(
            data, seed=seed, optimizer=optimizer, loss=lambda x, y: factor * inner(x, y)
        )

    return make


def test_a_variant_that_only_wants_another_rate_is_judged_level(tmp_path):
    counted = Counted()
    variants = {"plain": scaled(1, counted), "faint": scaled(0.01, counted)}
    assert itk.compare(variants, 2, itk.cosine(0.3)).summary["verdict"][1] == "worse"
    options = {"lr": [0.1, 1, 10], "folder": tmp_path}
    fair = itk.compare(variants, 2, itk.cosine(5), **options)
    plain, faint = fair.summary.to_dict("records")
    assert faint["lr"] == 100 * plain["lr"] and abs(faint["difference"]) < 0.005
    assert not {*fair.rates["seed"]} & {*fair.frame["seed"]}
    assert f"cosine({faint['lr']})" in fair.runs["faint", 0].code
    assert fair.plot().axes[2].get_xscale() == "log" and "own rate" in repr(fair)

    counted.steps.clear()
    more = itk.compare(variants, 2, itk.cosine(5), **options).with_seeds(4)
    assert {*counted.steps} == {3} and more.summary["lr"].equals(fair.summary["lr"])


def test_find_starts_from_the_suggestion_and_survives_divergence():
    variants = {1: scaled(1), 0.1: scaled(0.1)}
    found = itk.compare(variants, 2, itk.one_cycle, seeds=2, lr="find", lr_seeds=1)
    assert found.summary["lr"][1] == pytest.approx(10 * found.summary["lr"][0])
    with warnings.catch_warnings(action="error"):
        wild = itk.compare({"a": scaled(1)}, 1, seeds=1, lr=[1, 1e30], metric="valid_loss")
    assert wild.rates["valid_loss"].isna().any() and wild.summary["lr"][0] <= 1


@pytest.mark.parametrize(
    ("schedule", "options", "share"),
    [
        (itk.flat_then_cosine(0.02, 0.8), {"ema": 0.9, "mixup": 0.2}, 0.6),
        (itk.flat_then_cosine(0.02, 0.7), {"accumulate": 2}, 0.66),
        (0.02, {}, 0.52),
        (itk.one_cycle(0.02), {}, 1),
    ],
)
def test_lengths_equal_runs_of_their_own(schedule, options, share, tmp_path):
    counted = Counted()

    def make(seed):
        return point_learner(seed=seed, loss=counted.of(seed), **options)

    result = itk.compare({"a": make}, [15, 5, 10], schedule, seeds=1, folder=tmp_path)
    assert result.frame["epoch"].tolist() == result.summary["epoch"].tolist() == [5, 10, 15]
    cost = len(counted.steps) / (1 + ("mixup" in options)) / (30 * 6)
    assert cost == pytest.approx(share, abs=0.02)
    counted.steps.clear()
    again = itk.compare({"a": make}, [5, 10, 15], schedule, seeds=1, folder=tmp_path)
    assert not counted.steps and again.frame.equals(result.frame)
    for epochs in (5, 15):
        torch.manual_seed(0)
        (alone := make(0)).fit(epochs, schedule)
        assert same_weights(result.runs["a", 0, epochs].learner().model, alone.model)


def test_growing_images_share_no_trunk(photos):
    data = itk.ImageData.from_folder(photos, size=16, progressive=[8, 16], batch_size=17)

    def make():
        return itk.Learner(tiny_cnn(), data, seed=0, progress=False)

    result = itk.compare({"a": make}, [2, 4], 0.01, seeds=1)
    (alone := make()).fit(2, 0.01)
    assert result.frame["train_loss"][0] == alone.history.frame["train_loss"].iloc[-1]


def test_numbers_lie_on_an_axis():
    variants = {x: lambda x=x: point_learner(weight_decay=x) for x in (0, 1e-3, 0.1)}
    axes = itk.compare(variants, 1, 0.01, seeds=2).plot().axes[1]
    assert axes.get_xscale() == "symlog" and axes.get_xticks().tolist() == [0, 1e-3, 0.1]


def test_the_latex_table():
    scores = {"[a]_1 & 50%": [0.8441, 0.8461, 0.8477], "β": [0.9, math.nan, 0.9]}
    rows = [(name, *pair) for name, values in scores.items() for pair in enumerate(values)]
    frame = pd.DataFrame(rows, columns=["variant", "seed", "accuracy"])
    frame = frame.assign(epoch=1, seconds=frame["accuracy"] * np.nan, parameters=10, flops=2000)
    assert itk.Comparison(frame, frame, "accuracy", {}).to_latex(costs=True).splitlines()[2:6] == [
        r"Variant & Accuracy (\%) & Difference & Time & Parameters & FLOPs \\",
        r"\midrule",
        r"{[}a]\_1 \& 50\% & $84.6 \pm 0.4$ & -- & -- & 10 & 2 k \\",
        r"$\beta$ & -- & -- & -- & 10 & 2 k \\",
    ]


def test_figures_for_print_have_no_type_3_fonts(tmp_path):
    learn, file = point_learner(), tmp_path / "figure.pdf"
    study = itk.compare({"$a$": point_learner}, [1, 2], 0.01, seeds=2)
    for result in (study, learn.lr_find(), learn.fit(2)):
        (figure := result.plot(style="paper")).savefig(file)
        assert figure.get_figwidth() == 5.5 and b"/Type3" not in file.read_bytes()
        assert b"/FontFile2" in file.read_bytes()
    model = tiny_cnn()
    change = itk.diff(model, itk.to_network(model).replace(itk.Mish, nn.ReLU), style="paper")
    assert b"/Type3" not in change.save(file).read_bytes() and "Mish → ReLU" in change.svg()
    with pytest.raises(ValueError, match="paper"):
        study.plot(style="print")


def test_seeds_that_tie_on_one_image_settle_nothing():
    scores = {"variant": [*"aabb"], "seed": [0, 1] * 2, "accuracy": np.array([20, 24, 19, 23]) / 36}
    frame = pd.DataFrame(scores).assign(epoch=1, seconds=1, parameters=1, flops=1)
    run = SimpleNamespace(scores=SimpleNamespace(counts={"accuracy": 36}))
    result = itk.Comparison(frame, frame, "accuracy", {}, runs={("a", 0): run})
    assert result.summary["verdict"].tolist() == ["baseline", "within noise"]
    assert result.plot().axes[1].get_xlim()[1] <= 1.02


@pytest.mark.parametrize("shape", [itk.one_cycle, lambda peak: itk.one_cycle(peak, 0.1)])
def test_a_schedule_without_its_peak_is_refused(shape):
    with pytest.raises(TypeError, match="no peak"):
        itk.compare({"only": point_learner}, 1, shape)

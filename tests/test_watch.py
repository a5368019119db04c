"""`watch=True`: its numbers against plain torch, and that it changes nothing."""

import copy

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, point_learner, points, same_weights, tiny_cnn
from test_distributed import torchrun
from torch import nn

import imgtoolkit as itk

QUIET = {"progress": False, "precision": "fp32", "device": "cpu", "seed": 0}


def images(count=3, size=8):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count * size, 3, 12, 12, generator=generator)
    return list(zip(x.split(size), (torch.arange(len(x)) % 3).split(size), strict=True))


def assert_same_layers(learn, expected):
    pd.testing.assert_frame_equal(learn.history.layers, expected.history.layers, check_exact=True)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_numbers_are_those_of_plain_torch(accumulate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(800, 3))
    model[0].bias.data[:2] = -9
    before, batches = copy.deepcopy(model), images(accumulate)
    options = {"optimizer": "adamw", "accumulate": accumulate, "grad_clip": 1e-3} | QUIET
    learn = itk.Learner(model, (batches, None), watch=True, **options)
    layers = learn.fit(1, 0.01).layers.set_index("layer")

    x, y = (torch.cat(part) for part in zip(*batches, strict=True))
    F.cross_entropy(before(x), y, label_smoothing=0.1).backward()
    flat = nn.utils.parameters_to_vector
    old, new = flat(before[0].parameters()), flat(model[0].parameters())
    expected = {
        "mean": before[0](x).mean(),
        "std": before[0](x).std(correction=0),
        "gradient": flat(p.grad for p in before[0].parameters()).norm(),
        "update": (new - old).norm() / old.norm(),
    }
    for name, value in expected.items():
        assert layers[name]["0"] == pytest.approx(value.item(), rel=1e-4)
    assert layers["dead"].dropna().to_dict() == {"1": 0.25} and pd.isna(layers["gradient"]["1"])


def test_a_function_counts_for_the_layer_that_feeds_it():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.head = nn.Linear(12, 10), nn.Linear(10, 3)

        def forward(self, x):
            return self.head(F.gelu(self.up(x)).mean((1, 2)))

    model = Tokens()
    model.up.bias.data[:7] = -20
    learn = itk.Learner(model, (images(), None), watch=True, **QUIET)
    learn.fit(1)
    assert learn.layer_values("dead").values == {"up": pytest.approx(0.7)}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_call_of_a_layer_has_its_own_reading(accumulate):
    torch.manual_seed(0)
    relu, fc = nn.ReLU(), nn.Linear(8, 8)
    layers = nn.Flatten(), nn.Linear(432, 8), relu, fc, relu, fc, nn.Linear(8, 3)
    model, batches = nn.Sequential(*layers), images(accumulate, 64)
    model[1].bias.data[:2], fc.bias.data[:6], fc.bias.data[6:] = -50, -50, 5
    x, before = torch.cat([x for x, _ in batches]), copy.deepcopy(model)
    learn = itk.Learner(model, (batches, None), watch=True, accumulate=accumulate, **QUIET)
    rows = learn.fit(1).layers.set_index("layer")
    assert rows.index.tolist() == ["0", "1", "2#1", "3#1", "2#2", "3#2", "6"]
    assert rows["dead"].dropna().to_dict() == {"2#1": 0.25, "2#2": 0.75}
    means = [before[:end](x).mean().item() for end in range(1, 8)]
    assert rows["mean"].tolist() == pytest.approx(means, rel=1e-3, abs=1e-5)
    assert rows["gradient"]["3#1"] == rows["gradient"]["3#2"] > 0
    shown = itk.draw(learn, color_by="dead").frame["value"].dropna()
    assert shown.to_dict() == {2: 0.25, 4: 0.75}


class FusedAttention(nn.Sequential):
    """In eval mode and frozen, torch runs the encoder as one kernel, unless it has hooks."""

    def __init__(self):
        encoder = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True).requires_grad_(False)
        super().__init__(nn.Flatten(1, 2), encoder, nn.Flatten(), nn.Linear(432, 3))

    def train(self, mode=True):
        super().train(mode)[1].eval()
        return self


@pytest.mark.filterwarnings("ignore:Before the first step")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_cnn, {"mixup": 0.4, "ema": 0.9, "precision": "bf16"}),
        (FusedAttention, {}),
        (lambda: torch.compile(tiny_cnn(), backend="eager"), {}),
    ],
)
def test_the_weights_are_the_same_bit_for_bit(make, options):
    runs = []
    for watch in (False, True):
        torch.manual_seed(0)
        runs.append(itk.Learner(make(), (images(), images(1)), watch=watch, **QUIET | options))
        runs[-1].fit(7, 0.01)
    assert_same_run(*runs)
    layers = runs[1].history.layers
    assert runs[0].history.layers.empty and layers["step"].unique().tolist() == [0, 18, 20]
    assert layers["std"].notna().sum() > 9 and layers["dead"].notna().any()
    assert not any(module._forward_hooks for module in runs[1].model.modules())
    assert itk.draw(runs[1], color_by="update").frame["value"].notna().any()


def test_readings_follow_resume_undo_and_branch(tmp_path):
    whole = point_learner(watch=True)
    whole.fit(7, 0.01)
    point_learner(watch=True, run_dir=tmp_path / "a").fit(7, 0.01, until=(3, 1))
    learn = point_learner(watch=True, run_dir=tmp_path / "a")
    learn.resume()
    twin = learn.branch(tmp_path / "b")
    learn.fit(2, 0.1)
    assert learn.history.layers["step"].unique().tolist() == [0, 18, 36, 41, 42, 53]
    learn.undo()
    for other in (learn, twin, itk.Run.open(tmp_path / "a"), itk.Run.open(tmp_path / "b")):
        assert_same_layers(other, whole)
    twin.fit(1, 0.01)
    assert twin.history.layers["step"].max() == 47 and learn.history.layers["step"].max() == 41


def test_watching_may_begin_on_a_resume(tmp_path):
    point_learner(run_dir=tmp_path).fit(4, 0.01, until=1)
    learn, plain = point_learner(watch=True, run_dir=tmp_path), point_learner()
    assert learn.fit(4, 0.01, resume="strict").layers["step"].unique().tolist() == [18, 23]
    plain.fit(4, 0.01)
    assert same_weights(learn.model, plain.model)


def test_the_diagram_shows_the_dead_layer():
    learn = itk.Learner(tiny_cnn(), (images(), None), **QUIET)
    with pytest.raises(ValueError, match="watch=True"):
        itk.draw(learn, color_by="dead")
    learn.model[1].bias.data[:4], learn.watch = -30, True
    learn.fit(1)
    for name, layers in [("dead", ["2"]), ("gradient", ["0", "1", "6"])]:
        values = itk.draw(learn, color_by=name).frame.set_index("path")["value"].dropna()
        assert values.index.tolist() == layers
    assert learn.layer_values("dead").values == {"2": 0.5}


def test_a_sweep_names_the_first_layer_to_break():
    def sweep(watch):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
        options = {"optimizer": "adamw", "lr_scales": {"2": 1e-3, "*": 1}} | QUIET
        learn = itk.Learner(model, (points(), None), watch=watch, **options)
        found = learn.lr_find(end=1000, steps=40, trials=False)
        assert learn.history.layers.empty
        return found

    plain, watched = sweep(False), sweep(True)
    assert plain.frame.equals(watched.frame) and plain.first_break is None
    assert watched.first_break.layer == "0" and watched.first_break.lr > 0.1
    assert watched.layers["lr"].unique().tolist() == watched.frame["lr"].tolist()


def test_two_processes_read_what_one_does(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import os, torch
from helpers import points
import imgtoolkit as itk

rank = int(os.environ["RANK"])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
halves = [(x[rank::2], y[rank::2]) for x, y in points(24, 4)]
learn = itk.Learner(model, (halves, None), watch=True, **{QUIET!r})
learn.fit(1, 0.01).layers.to_json({str(tmp_path)!r} + f"/{{rank}}.json")
""")
    torchrun(script)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))
    expected = itk.Learner(model, (points(24, 4), None), watch=True, **QUIET).fit(1, 0.01).layers
    assert expected["dead"].max() > 0
    for rank in (0, 1):
        found = pd.read_json(tmp_path / f"{rank}.json", dtype={"layer": str})
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-6)

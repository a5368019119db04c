"""`learn.check()`, and what `fit` and `lr_find` say of it. The benchmark has more models."""

import copy
import runpy
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import TESTS, point_learner, points, same_weights, tiny_cnn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import imgtoolkit as itk
from imgtoolkit.core.rng import get_rng_state
from imgtoolkit.core.state import state_digest

planted = runpy.run_path(str(TESTS.parent / "benchmarks/faults.py"))
FAULTS, faulty_learner, batches = (planted[n] for n in ("FAULTS", "faulty_learner", "batches"))
SMALL = [name for name, (make, *_) in FAULTS.items() if "resnet" not in make.__name__]


def said(learn):
    return [tuple(row) for row in learn.check().frame[["kind", "layer"]].to_numpy()]


def learner(model, **options):
    return itk.Learner(model, (batches(32), None), progress=False, **options)


@pytest.mark.parametrize("name", SMALL)
def test_a_planted_fault_is_found_at_its_layer(name):
    assert FAULTS[name][3:] in said(faulty_learner(name, precision="fp32"))


def zero_head():
    model = planted["vit"]()
    nn.init.zeros_(model.head.weight)
    return model


def normalises_itself():
    model = planted["cnn"]()
    model.register_forward_pre_hook(lambda _, args: args[0] / 60)
    return model


@pytest.mark.parametrize(
    ("make", "factor"),
    [
        (planted["cnn"], 1),
        (planted["Encoder"], 1),
        (zero_head, 1),
        (normalises_itself, 60),
        (lambda: timm.create_model("test_resnet", num_classes=10), 1),
        (lambda: timm.create_model("test_convnext", num_classes=10), 1),
        (lambda: timm.create_model("test_efficientnet", num_classes=10), 1),
    ],
)
def test_a_healthy_model_has_no_finding_and_no_warning(make, factor):
    torch.manual_seed(0)
    data = [(x * factor, y) for x, y in batches(32)]
    learn = itk.Learner(make(), (data, None), progress=False)
    frame = learn.check().frame
    assert frame.empty and list(frame) == ["kind", "layer", "message"]
    with warnings.catch_warnings(action="error"):
        learn.fit(1)


def test_a_fault_is_seen_behind_a_head_that_starts_at_zero():
    model = zero_head()
    planted["gradient_times"](1e-8)(model.blocks[0])
    assert said(learner(model)) == [("vanishing", "blocks.0.mlp.fc2")]


def test_a_loss_of_the_users_is_understood():
    model = nn.Sequential(planted["cnn"](), nn.Softmax(1))
    assert said(learner(model, loss=lambda p, y: F.nll_loss(p.log(), y))) == []
    assert said(learner(model, loss=lambda p, y: F.cross_entropy(p, y))) == [("probabilities", "1")]
    summed = learner(model[0], loss=nn.CrossEntropyLoss(reduction="sum")).check()
    assert "mean, not its sum" in repr(summed)


def test_layers_frozen_after_training_are_not_random():
    learn = point_learner(optimizer="adamw")
    learn.model[0].requires_grad_(False)
    assert said(learn) == [("frozen_random", "0")]
    learn.model[0].requires_grad_(True)
    learn.fit(3, 0.01)
    learn.model[0].requires_grad_(False)
    assert said(learn) == []


def test_a_check_changes_nothing():
    class Counting(itk.Callback):
        def __init__(self):
            self.batches = 0

        def before_batch(self, learn):
            self.batches += 1

    def make():
        x, y = batches(12)[0]
        order = torch.Generator().manual_seed(0)
        loader = DataLoader(TensorDataset(x, y % 3), 4, shuffle=True, generator=order)
        model = tiny_cnn()
        nn.init.zeros_(model[-1].weight)
        options = {"mixup": 0.4, "callbacks": [Counting()], "seed": 0, "progress": False}
        return itk.Learner(model, (loader, None), **options)

    checked, plain = make(), make()
    checked.model.eval()
    before, rng = copy.deepcopy(checked.model), state_digest(get_rng_state())
    assert checked.check().frame.empty
    assert same_weights(checked.model, before) and state_digest(get_rng_state()) == rng
    assert not any(module.training or module._forward_hooks for module in checked.model.modules())
    assert checked.model[1].momentum == 0.1 and checked.model[0].weight.grad is None
    for learn in (checked, plain):
        learn.fit(2)
    assert same_weights(checked.model, plain.model) and checked.callbacks[0].batches == 8


def test_fit_warns_once_before_the_weights_move():
    learn = faulty_learner("detached body")
    before = learn.model.head.weight.clone()
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="norm3"):
        learn.fit(1)
    assert torch.equal(learn.model.head.weight, before)

    learn = faulty_learner("softmax")
    with pytest.warns(UserWarning, match=r"(?s)Remove the softmax.*learn\.check") as caught:
        learn.fit(2)
        learn.fit(1)
    assert len(caught) == 1


def test_lr_find_gives_no_number_for_a_model_that_ignores_its_input():
    learn = point_learner([[(x, y * 0) for x, y in points()], None], optimizer="adamw")
    learn.model[3].p = 1.0
    with pytest.warns(UserWarning, match=r"layer '3'.*learn\.check\(\)"):
        sweep = learn.lr_find(steps=30)
    assert sweep.suggestion is None and sweep.trials.empty

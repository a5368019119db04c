"""Schedules and optimisers, against torch's."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import point_learner
from torch import nn
from torch.optim import lr_scheduler

import imgtoolkit as itk

SCHEDULES = [
    itk.constant(0.1, momentum=0.8),
    itk.flat_then_cosine(np.float64(0.01), 0.5, final_lr=1e-4),
    itk.one_cycle(0.02, momentum=None),
    itk.piecewise_linear([0, 0.2, 1], [0, 0.05, 0], momenta=[0.9, 0.8, 0.9]),
    itk.warm_up(itk.join_schedules([itk.cosine(0.1), 0.01, itk.one_cycle(0.1)], [2, 1, 1]), 0.1),
    itk.Schedule(lambda progress: 0.1 * (1 - progress), momentum=0.7),
]


def test_one_cycle_is_torchs():
    optimizer, steps = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1, momentum=0.9), 2000
    scheduler, ours = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps), itk.one_cycle(0.1)
    for step in range(steps):
        group = optimizer.param_groups[0]
        # torch puts its peak and its end one step earlier.
        assert ours(step / steps) == pytest.approx(group["lr"], abs=3e-4)
        assert ours.momentum(step / steps) == pytest.approx(group["momentum"], abs=3e-4)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_a_repr_rebuilds_it_and_every_group_follows_it(schedule):
    rebuilt = eval(repr(schedule), {name: getattr(itk, name) for name in dir(itk)})
    assert rebuilt.table(50).equals(schedule.table(50))
    learn, seen = point_learner(lr_scales={"0": 0.1}), []
    learn.optimizer.register_step_pre_hook(
        lambda opt, *_: seen.append([(g["lr"], g["betas"][0]) for g in opt.param_groups])
    )
    for _ in range(2):
        learn.fit(2, schedule)
    table = schedule.table(12).fillna(0.95)
    expected = [
        [(lr * scale, momentum) for scale in (0.1, 0.1, 1, 1)]
        for lr, momentum in zip(table["lr"], table["momentum"], strict=True)
    ]
    assert np.allclose(seen, expected * 2) and np.allclose(
        learn.history.steps["lr"][:12], table["lr"]
    )


def test_fit_takes_torchs_schedulers():
    def rates(make, epochs=3):
        return point_learner(optimizer="sgd").fit(epochs, make).steps["lr"].to_numpy()

    assert np.allclose(rates(lambda opt: lr_scheduler.StepLR(opt, 1))[::6], [1e-3, 1e-4, 1e-5])
    cycle = rates(lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=18))
    assert cycle[0] == pytest.approx(0.004) and cycle[-1] < 1e-6 < 0.09 < cycle.max()
    adapted = rates(lambda opt: itk.cosine(0.1).to_torch(opt, 18))
    assert np.allclose(adapted, itk.cosine(0.1).table(18)["lr"])
    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9)
    assert np.allclose(rates(plateau)[::6], [1e-3, 1e-3, 1e-4])


def test_ranger_is_torchs_radam_inside_lookahead():
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 9).double()) for _ in range(2))
    settings = {"lr": 0.05, "betas": (0.95, 0.99), "eps": 1e-12, "weight_decay": 0.1}
    ranger = itk.Ranger([ours], **settings)
    radam = torch.optim.RAdam([theirs], **settings, decoupled_weight_decay=True)
    slow = theirs.detach().clone()
    for step in range(1, 40):
        for weight, optimizer in [(ours, ranger), (theirs, radam)]:
            weight.grad = (weight.detach() * step).cos()
            optimizer.step()
        if step % 6 == 0:
            theirs.data.copy_(slow.lerp_(theirs.data, 0.5))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("optimizer", ["ranger", "adamw", "sgd", "muon"])
def test_weight_decay_is_decoupled_and_spares_norms_and_biases(optimizer):
    learn = point_learner(optimizer=optimizer, weight_decay=0.5, loss=lambda out, _: out.sum() * 0)
    before = copy.deepcopy(learn.model)
    learn.fit(1, 0.1)
    for old, new in zip(before.parameters(), learn.model.parameters(), strict=True):
        assert torch.equal(old, new) if old.ndim == 1 else (new.abs() < 0.9 * old.abs()).all()


def test_one_cycle_policy_is_sgd_with_those_rates():
    rates, momenta = [0.1, 0.3, 0.2], [0.9, 0.5, 0.7]
    ours, theirs = ([nn.Parameter(torch.ones(2)) for _ in range(2)] for _ in range(2))
    policy = itk.OneCyclePolicy([{"params": [weight]} for weight in ours], rates, momenta)
    sgd = torch.optim.SGD(theirs, 1)
    for step in (0, 1, 2, 2):
        assert (policy.current_lr(), policy.current_momentum()) == (rates[step], momenta[step])
        sgd.param_groups[0].update(lr=rates[step], momentum=momenta[step])
        for weight in ours + theirs:
            weight.grad = weight.detach().clone()
        policy.step()
        sgd.step()
        state = policy.state_dict()
        policy = itk.OneCyclePolicy([{"params": [weight]} for weight in ours], rates, momenta)
        policy.load_state_dict(state)
    torch.testing.assert_close(ours, theirs)

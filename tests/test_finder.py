"""The LR finder changes nothing, and says so when it cannot tell; `compare` is fair."""

import copy
import math
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import point_learner, points, same_weights, tiny_cnn
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import imgtoolkit as itk
from imgtoolkit.train.lr_find.sweep import Sweep
from imgtoolkit.train.lr_find.trials import MAX_TRIALS, Search, trial_rates, trial_steps


def interrupt(so_far):
    if len(so_far().frame) == 7:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("loader", ["ImageData", "DataLoader"])
def test_a_fit_after_sweeps_equals_one_without(photos, loader):
    def learner():
        if loader == "DataLoader":
            samples, generator = TensorDataset(*points(96, 96)[0]), torch.Generator().manual_seed(0)
            return point_learner((DataLoader(samples, 16, True, generator=generator), None))
        data = itk.ImageData.from_folder(photos, size=8, batch_size=16, device="cpu")
        model = tiny_cnn()
        model[0].requires_grad_(False)
        return itk.Learner(model, data, seed=0, progress=False)

    plain, swept = learner(), learner()
    for _ in range(2):
        weights, rng = copy.deepcopy(swept.model.state_dict()), torch.get_rng_state()
        assert len(swept.lr_find(steps=20, on_update=lambda _: None).frame) > 10
        with pytest.raises(KeyboardInterrupt):
            swept.lr_find(on_update=interrupt)
        with pytest.raises(ZeroDivisionError):
            swept.lr_find(on_update=lambda _: 1 / 0)
        assert same_weights(swept.model, weights) and torch.equal(torch.get_rng_state(), rng)
        plain.fit(2, 0.02)
        swept.fit(2, 0.02)
        assert same_weights(plain.model, swept.model)


def test_a_suggestion_is_steady_and_trains():
    learners = [
        point_learner((points(2048, 64), points(500)), seed=s, optimizer="adamw") for s in range(3)
    ]
    sweeps = [learn.lr_find(end=100) for learn in learners]
    rates = [sweep.suggestion for sweep in sweeps]
    assert max(rates) / min(rates) < 2.5 and sweeps[0].range[0] < rates[0] < sweeps[0].range[1]
    assert sweeps[0].diverged and len(sweeps[0].frame) < 100
    assert set(sweeps[0].marks) == {"steepest", "minimum/10", "valley"}
    assert learners[0].fit_one_cycle(2, rates[0]).frame["accuracy"].iloc[-1] > 0.9


def test_trials_leave_no_trace_when_finished_interrupted_or_stopped():
    def in_the_second_trial(action):
        return lambda so_far: len(so_far().trials) == 1 and action()

    plain, tried = (point_learner((points(512, 32), None), optimizer="adamw") for _ in range(2))
    options, rng = {"end": 100, "steps": 40}, torch.get_rng_state()
    whole, alone = tried.lr_find(**options), tried.lr_find(**options, trials=False)
    stopped = tried.lr_find(**options, on_update=in_the_second_trial(tried.stop))
    with pytest.raises(KeyboardInterrupt):
        interrupt = in_the_second_trial(lambda: signal.raise_signal(signal.SIGINT))
        tried.lr_find(**options, on_update=interrupt)
    assert len(whole.trials) > 2 and alone.trials.empty and whole.frame.equals(alone.frame)
    assert len(stopped.trials) == 1 and repr(stopped) == repr(alone) != repr(whole)
    assert torch.equal(torch.get_rng_state(), rng)
    plain.fit(2, 0.02)
    tried.fit(2, 0.02)
    assert same_weights(plain.model, tried.model)


@pytest.mark.parametrize("curvature", [1.0, 7.0, 300.0])
def test_trials_match_descent_on_a_parabola_and_keep_clear_of_its_limit(curvature):
    # Each step multiplies the weight by 1 - lr * curvature, so rates over 2 / curvature diverge.
    model, batches = nn.Linear(1, 1, bias=False), [(torch.ones(2, 1), torch.zeros(2))]
    nn.init.ones_(model.weight)
    learn = itk.Learner(
        model,
        (batches, None),
        loss=lambda out, _: curvature / 2 * out.square().mean(),
        optimizer=torch.optim.SGD,
        precision="fp32",
    )
    sweep = learn.lr_find(end=1000, steps=60)
    assert 0.05 < sweep.suggestion * curvature < 2 and sweep.range[1] * curvature < 4
    steps = trial_steps(len(sweep.frame))
    for peak, loss in sweep.trials.query("loss < inf").itertuples(index=False):
        weights = torch.tensor(
            [1, *(1 - lr * curvature for lr in trial_rates(peak, steps))]
        ).cumprod(0)
        expected = curvature / 2 * weights[int(0.6 * steps) : steps].square().mean().item()
        assert loss == pytest.approx(expected, rel=1e-3, abs=1e-9)


def test_luck_in_the_batches_does_not_lead_a_trained_model_to_a_tiny_rate():
    lrs = np.geomspace(1e-6, 10, 100)
    for seed in range(200):
        rng, trials = np.random.default_rng(seed), []
        losses, luck = 0.5 + lrs + rng.normal(0, 0.05, 100), rng.normal(0, 0.05, 20).mean()
        frame = pd.DataFrame({"repeat": 0, "lr": lrs, "loss": losses})
        sweep = Sweep(frame, (1e-6, 10), True)
        while lr := sweep._search.next_rate():
            trials.append({"lr": lr, "loss": 0.5 + luck + lr})
            sweep = Sweep(frame, (1e-6, 10), True, pd.DataFrame(trials))
        assert 1e-3 <= sweep.suggestion < 5e-2, seed


@given(
    losses=st.lists(st.floats(-1, 5) | st.just(math.inf), min_size=MAX_TRIALS, max_size=MAX_TRIALS),
    guess=st.floats(1e-4, 0.5),
)
def test_any_search_ends_inside_its_limits(losses, guess):
    search = Search({}, guess, (4e-5, 0.5), start=2.3, clear=0.05)
    while lr := search.next_rate():
        assert lr not in search.losses and 4e-5 <= lr <= 0.5
        search.losses[lr] = losses.pop()
    if search.suggestion is None:
        assert set(search.losses.values()) == {math.inf}
    else:
        assert 4e-5 <= search.suggestion <= min(0.5, search.ceiling)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"start": 1e-12, "end": 1e-8}, "flat.*higher end"),
        ({"steps": 5, "end": 1e-2}, "too short"),
        ({"start": 100, "end": 1e6}, "diverged at once.*lower start"),
        ({"end": 1e-2}, "higher end"),
    ],
)
def test_an_unreadable_sweep_gives_advice_and_no_number(options, advice):
    with pytest.warns(UserWarning, match=advice):
        sweep = point_learner(optimizer="adamw").lr_find(**options)
    assert sweep.suggestion is None and sweep.range is None and "<img" in sweep.html()


@pytest.mark.parametrize("factor", [1e-3, 1, 1e6])
def test_the_range_moves_to_the_answer_and_the_search_costs_two_and_a_half_sweeps(factor):
    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    learn = point_learner((points(1024, 32), points(300)), optimizer=torch.optim.SGD, loss=loss)
    for weight in learn.model.parameters():
        weight.register_hook(lambda gradient: factor * gradient)
    steps = []
    sweep = learn.lr_find(on_update=steps.append)
    assert 0.1 < sweep.suggestion * factor < 5
    assert factor != 1 or len(steps) <= 2.5 * 100 + 100 * (sweep.limits[1] > 10)
    assert learn.fit_one_cycle(2, sweep.suggestion).frame["accuracy"].iloc[-1] > 0.85


def test_a_network_that_dies_is_not_sent_to_higher_rates():
    torch.manual_seed(0)
    noise = [(torch.rand(32, 8), torch.randint(3, (32,))) for _ in range(100)]
    layers = [layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(8, 3))
    learn = itk.Learner(model, (noise, None), optimizer="adamw", precision="fp32", progress=False)
    sweep = learn.lr_find()
    assert sweep.suggestion < sweep.died_at < 1 and "died" in repr(sweep)


def test_a_trained_model_whose_loss_shoots_up_gets_a_rate():
    lrs = np.geomspace(1e-6, 10, 100)
    for seed in range(50):
        rng = np.random.default_rng(seed)
        losses = 0.003 * np.exp(1.5 * rng.normal(size=100)) + 50 * np.maximum(0, lrs - 0.01)
        frame = pd.DataFrame({"repeat": 0, "lr": lrs, "loss": losses})
        for rows in (70, 100):
            assert 1e-4 < Sweep(frame[:rows], (1e-6, 10)).suggestion < 0.01


def test_compare_pairs_runs_matches_scipy_and_resumes(photos, tmp_path):
    data, labels = itk.ImageData.from_folder(photos, size=8, batch_size=11), {}

    def variant(name, activation):
        def make(seed):
            def loss(outputs, targets):
                if outputs.requires_grad and len(targets) > 2:
                    labels.setdefault((name, seed), []).append(targets.tolist())
                return nn.functional.cross_entropy(outputs, targets)

            (model := tiny_cnn(seed=seed))[2] = activation()
            return itk.Learner(model, data, loss=loss)

        return make

    variants = {name: variant(name, act) for name, act in [("relu", nn.ReLU), ("<b>/..", nn.GELU)]}
    options = {"folder": tmp_path, "metric": "valid_loss"}
    itk.compare(variants, 2, 0.01, seeds=2, **options)
    assert labels["relu", 0] == labels["<b>/..", 0] != labels["relu", 1]
    labels.clear()
    result = itk.compare(variants, 2, 0.01, seeds=3, **options)
    assert {seed for _, seed in labels} == {2} and len(result.frame) == 6

    first, second = (result.frame.query("variant == @name")["valid_loss"] for name in variants)
    test, row = stats.ttest_rel(second, first), result.summary.iloc[1]
    interval = (
        row["difference"] - row["difference_margin"],
        row["difference"] + row["difference_margin"],
    )
    assert interval == pytest.approx(tuple(test.confidence_interval()))
    assert (row["verdict"] == "within noise") == (test.pvalue > 0.05)
    assert "<b>/.." not in result._repr_html_() and "&lt;b&gt;/.." in result._repr_html_()
    with pytest.raises(ValueError, match="epochs: was 2"):
        itk.compare(variants, 3, 0.01, **options)


def test_ranger_takes_full_steps_in_a_sweep_and_warms_up_afterwards():
    # The loss is the one weight, so the fall from step to step is the length of the step.
    model, batches = nn.Linear(1, 1, bias=False), [(torch.ones(2, 1), torch.zeros(2))] * 12
    ranger = itk.Ranger(model.parameters())
    options = {"loss": lambda out, _: out.mean(), "precision": "fp32", "progress": False}
    learn = itk.Learner(model, (batches, None), optimizer=ranger, **options)
    sweep = learn.lr_find(start=1e-3, end=2e-3, steps=12, on_update=lambda _: None).frame
    steps = learn.fit(1, 1e-3).steps
    swept, fitted = ((t["loss"][8] - t["loss"][9]) / t["lr"][8] for t in (sweep, steps))
    assert swept == pytest.approx(1, abs=0.01) and fitted < 0.2

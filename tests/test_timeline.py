"""A run only grows: whatever is undone, rewound or killed can be had again, exactly."""

import os
import random
import shutil
import threading
import warnings
from functools import partial

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import After, assert_same_run, point_learner, points, same_weights, tiny_cnn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import imgtoolkit as itk
from imgtoolkit.core.state import cpu_copy

pytestmark = pytest.mark.filterwarnings("ignore:This fit has collapsed")
SEEDS = int(os.environ.get("STRESS_SEEDS", 4))
SCHEDULES = [0.02, itk.one_cycle(0.05), lambda progress: 0.04 * (1 - progress) ** 2]


def learner(run_dir=None, **options):
    samples, generator = TensorDataset(*points(64, 64)[0]), torch.Generator().manual_seed(1)
    train = DataLoader(samples, 16, shuffle=True, generator=generator)
    options = {"ema": 0.5, "mixup": 0.2} | options
    return point_learner((train, points(41)), run_dir=run_dir, **options)


def unbroken(path):
    """A twin that went straight along `path`: by fit, its plans and the place that it reached."""
    twin = learner()
    for plans, end in path:
        for i, (_, epochs, schedule) in enumerate(plans):
            until = plans[i + 1][0] if i + 1 < len(plans) else end
            if i:
                twin.replan(epochs, schedule)
            twin.resume(until=until) if i else twin.fit(epochs, schedule, until=until)
    return twin


def assert_agrees(learn):
    """The folder's record, its tables and its best weights are the Learner's."""
    run, frame = itk.Run.open(learn.run_dir), learn.history.frame
    assert run.history.steps.equals(learn.history.steps) and run.code == learn.code
    assert len(pd.read_csv(learn.run_dir / "history.csv")) == len(frame) == run.epochs
    if len(frame):
        best = torch.load(learn.run_dir / "best_loss.pt")["scores"]["valid_loss"]
        assert best == frame["valid_loss"].min()
    assert (learn.run_dir / "best_metric.pt").exists() == bool(len(frame))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_steering_matches_an_unbroken_twin(tmp_path, seed):
    rng, path, redo = random.Random(seed), [], []
    options = {"keep_fits": [None, 2][seed % 2]}
    learn = learner(tmp_path / "0", **options)
    for turn in range(1, 26):
        action = rng.choice(
            ["fit", "resume", "replan", "undo", "redo", "rewind", "rewind", "other"]
        )
        at, schedule = learn.position, rng.choice(SCHEDULES)
        until = rng.choice([None, (at.epoch + 1, 0), (at.epoch + 1, rng.randrange(1, 4))])
        if action == "fit" or not (path or redo):
            learn.fit(epochs := rng.randrange(1, 5), schedule, until=until)
            path, redo = [*path, ([((0, 0), epochs, schedule)], learn.position.place)], []
        elif action == "resume" and path and not at.finished:
            learn.resume(until=until)
            path, redo = [*path[:-1], (path[-1][0], learn.position.place)], []
        elif action == "replan" and path and not at.finished:
            learn.replan(epochs := at.epoch + rng.randrange(1, 3), schedule)
            path = [*path[:-1], ([*path[-1][0], (at.place, epochs, schedule)], at.place)]
        elif action == "undo" and path:
            try:
                learn.undo()
                path, redo = path[:-1], [*redo, path]
            except ValueError as error:
                assert "too far back" in str(error) and options["keep_fits"]
        elif action == "redo" and redo:
            learn.redo()
            path = redo.pop()
        elif action == "rewind" and learn.run.epochs:
            learn.rewind(left := rng.randrange(learn.run.epochs) + 1)
            redo, earlier = [*redo, path], []
            for plans, end in path:
                if left <= end[0]:
                    path = [*earlier, ([p for p in plans if p[0] < (left, 0)], (left, 0))]
                    break
                earlier, left = [*earlier, (plans, end)], left - end[0]
        elif action == "other" and path and not options["keep_fits"] and rng.random() < 0.5:
            learn, redo = learn.branch(tmp_path / str(turn)), []
            options = {"keep_fits": 1}  # a branch has only its last fit's start
        elif action == "other":
            (learn := learner(learn.run_dir, keep_fits=learn.keep_fits)).reopen()
        assert_same_run(learn, unbroken(path))
        assert_agrees(learn)


def script(folder):
    learn, seen = learner(folder / "run"), []
    for work in [
        partial(learn.fit, 1, 0.01, resume=True),
        partial(learn.fit, 2, 0.05, resume=True),
        learn.undo,
        learn.redo,
        partial(learn.rewind, 2),
        partial(learn.replan, 2, itk.cosine(0.03)),
        lambda: seen.append(learn.branch(folder / "branch").resume().steps["loss"].tolist()),
        learn.resume,
    ]:
        work()
        seen.append(learn.evaluate())
    return learn, seen


def test_a_kill_before_any_rename_loses_nothing(tmp_path, monkeypatch):
    """What the disk holds just before a rename is what a kill at that moment would leave."""
    replace, moments = os.replace, []

    def copying(source, target):
        moments.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(moments))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        whole, expected = script(tmp_path / "live")
    assert len(moments) > 100
    shutil.rmtree(tmp_path / "live")
    for moment in moments[:: 1 if SEEDS > 4 else 7]:
        learn, seen = script(folder := moment.rename(tmp_path / "live"))
        assert seen == expected, moment.name
        assert_same_run(learn, whole)
        assert_agrees(learn)
        shutil.rmtree(folder)


def test_a_bad_change_is_taken_back_alone_and_can_be_had_again_after_a_restart(tmp_path):
    (plain := learner()).fit(4, 0.05)
    learn = learner(tmp_path)
    spoiled = learn.fit(4, 0.05, callbacks=[After(10, lambda own: own.replan(4, 50.0))])
    weights = cpu_copy(learn.model.state_dict())
    learn.rewind((2, 2))
    assert learn.run.status == "stopped" and len(learn.run.fits[0].plans) == 1
    (later := learner(tmp_path)).redo()
    assert later.history == spoiled and same_weights(later.model, weights)
    with pytest.raises(ValueError, match="no undo or rewind"):
        later.redo()
    with pytest.raises(ValueError, match="has 4 epochs"):
        later.rewind(5)
    later.rewind(2)
    later.resume()
    assert_same_run(later, plain)
    (left,) = later.run.undone
    later.redo(left)
    history = left[1]
    assert later.history == history == spoiled


def test_rewinding_into_an_earlier_fit_brings_back_its_options_and_frozen_layers():
    def first_fit():
        (learn := learner(optimizer="sgd")).model[0].requires_grad_(False)
        with warnings.catch_warnings(action="ignore"):
            return learn.fit(3, 0.05), learn

    (_, whole), (_, learn) = first_fit(), first_fit()
    learn.model.requires_grad_(True)
    learn.mixup, learn.optimizer = 0, "adamw"
    learn.fit(1)
    learn.rewind(1)
    learn.resume()
    assert_same_run(learn, whole)


def test_a_script_with_many_fits_sees_each_ones_weights_again(tmp_path):
    def run():
        learn = learner(tmp_path, keep_fits=2)
        for _ in range(5):
            learn.fit(1, 0.02, resume=True)
            yield cpu_copy(learn.model.state_dict())
            learn.model[4].bias.data += 0.1

    assert all(map(same_weights, [*run()], run()))


def test_a_load_that_is_added_to_a_script_is_noticed(tmp_path):
    (first := learner(tmp_path)).fit(2, 0.05, resume=True)
    first.fit(1, 0.01, resume=True)
    (learn := learner(tmp_path)).fit(2, 0.05, resume=True)
    learn.load("best_loss")
    with pytest.raises(ValueError, match="loaded or edited before this fit"):
        learn.fit(1, 0.01, resume=True)


class Unrepeatable(itk.Callback):
    """As a GPU is."""

    def after_loss(self, learn):
        learn.step.loss = learn.step.loss * (1 + random.SystemRandom().random() / 1e3)


def test_weights_that_cannot_be_had_again_are_refused_and_the_script_goes_on(tmp_path):
    make = partial(learner, tmp_path, keep_fits=1, callbacks=[Unrepeatable()])
    first = make()
    for _ in range(3):
        first.fit(1, 0.02, resume=True)
    before = first.evaluate()
    with pytest.raises(ValueError, match=r"epoch 1 were not kept.*epochs \[2, 3\]"):
        first.rewind(1)
    assert first.evaluate() == before and first.run.epochs == 3
    with pytest.warns(UserWarning, match="not kept"):
        (learn := make()).fit(1, 0.02, resume=True)
    for use in (learn.evaluate, learn.model.state_dict, learn.branch, partial(learn.fit, 1)):
        with pytest.raises(ValueError, match=r"not kept.*reopen"):
            use()
    for _ in range(2):
        learn.fit(1, 0.02, resume=True)
    assert_same_run(learn, first)


def test_a_long_fit_keeps_few_states(tmp_path, monkeypatch):
    learner(tmp_path / "probe").fit(1)
    size = (tmp_path / "probe/last.pt").stat().st_size
    monkeypatch.setattr("imgtoolkit.runs.budget.KEPT_BYTES", 24 * size)
    (learn := learner(tmp_path / "run")).fit(30, 0.01)
    assert sum(file.stat().st_size for file in learn.run_dir.glob("fit-*.pt")) < 8 * size
    loss = learn.history.frame["valid_loss"][:13]
    learn.rewind(13)
    assert learn.evaluate()["loss"] == loss.iloc[-1]
    learn.load("best_loss")
    assert learn.evaluate()["loss"] == loss.min()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", ["ranger", "sgd", "adamw"])
def test_a_collapse_is_named_at_once_and_healthy_fits_are_not(optimizer):
    data, lr = (points(480), points(41)), {"ranger": 0.05, "sgd": 0.1, "adamw": 0.02}[optimizer]
    learn = point_learner(data, optimizer=optimizer)
    for schedule in (itk.warm_up(itk.cosine(lr), 0.3), itk.one_cycle(3 * lr), 2 * lr):
        learn.fit(2, schedule)
    with pytest.warns(UserWarning, match=r"rate 30, .*learn\.rewind\(8\)"):
        learn.fit(9, lambda progress: lr if progress < 0.25 else 30, until=3)
    assert learn.run.status == "stopped" and learn.run.fits[-1].concern
    learn.rewind(8)
    assert learn.run.fits[-1].concern is None
    with pytest.warns(UserWarning, match=r"rate 30, .*learn\.undo\(\)"):
        (first := point_learner(data, optimizer=optimizer.replace("sgd", "muon"))).fit(2, 30.0)
    assert first.run.status == "collapsed"


def test_an_untrained_or_collapsed_model_replaces_no_export(photos, tmp_path):
    data, file = itk.ImageData.from_folder(photos, size=16, device="cpu"), tmp_path / "m.onnx"
    learn = itk.Learner(tiny_cnn(), data, progress=False)
    with pytest.raises(ValueError, match="untrained"):
        learn.export(file)
    learn.fit(40, 0.1)
    with warnings.catch_warnings(action="ignore"):
        good = learn.export(file := tmp_path / "m.safetensors").read_bytes()
        (elsewhere := tiny_cnn()).load_state_dict(learn.model.state_dict())
        elsewhere[6].bias.data += 1e-3
        itk.Learner(elsewhere, data).export(tmp_path / "other.safetensors")
    learn.optimizer = "adamw"
    learn.fit(10, 30.0)
    with pytest.raises(ValueError, match=r"replace an export.*collapsed"):
        learn.export(file)
    learn.fit(1, 1e-4)
    assert learn.run.status == "collapsed"
    learn.undo()
    learn.undo()
    learn.model[6] = nn.Linear(8, 3)
    learn.fit(1, until=0)
    for spoil, why in [(learn.undo, "untrained"), (learn.model[6].bias.data.log_, "NaN")]:
        spoil()
        with pytest.raises(ValueError, match=why):
            learn.export(file)
    with pytest.warns(UserWarning, match="edited since the last fit"):
        learn.rewind(40)
    learn.data = itk.ImageData.from_folder(photos, size=16, device="cpu", mean=(0, 0, 0))
    with pytest.raises(ValueError, match="trained with mean="):
        learn.export(file)
    learn.undo()
    with pytest.raises(ValueError, match=r"untrained.*redo"):
        learn.export(file)
    assert file.read_bytes() == good


def test_an_automatic_precision_is_chosen_again_and_the_record_says_so(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("imgtoolkit.core.devices.native_precision", lambda _: "fp16")
        learner(tmp_path, precision="auto").fit(2, 0.01, until=1)
    monkeypatch.setattr("imgtoolkit.core.devices.native_precision", lambda _: "fp32")
    parts = learner()
    (learn := itk.Run.open(tmp_path).learner(parts.model, parts.data)).resume(progress=False)
    (fit,) = itk.Run.open(tmp_path).fits
    assert learn.precision == "fp32" and not fit.exact and "precision fp32 for fp16" in fit.notes[0]
    assert fit.machine["torch"] == torch.__version__ and "precision fp32" in learn.code


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("kind", ["plain", "checkpointed", "attention"])
def test_fits_on_two_threads_and_a_model_built_beside_them_keep_their_own_numbers(kind):
    def make(seed):
        learn = learner(seed=seed)
        if kind == "checkpointed":
            learn.model[3] = Recomputed(nn.Dropout(0.3), nn.Linear(32, 32))
        elif kind == "attention":
            learn.model[3] = nn.TransformerEncoderLayer(32, 2, 16, 0.3)
        return learn

    learners, turn = [make(0), make(1)], threading.Barrier(3, timeout=60)

    class Waits(itk.Callback):
        def after_step(self, learn):
            turn.wait()

    tasks = [own.start(partial(own.fit, 2, 0.05, callbacks=[Waits()])) for own in learners]
    torch.manual_seed(7)
    built = [(turn.wait(), nn.Linear(8, 8).weight)[1] for _ in range(8)]
    for task in tasks:
        task.wait()
        assert task.error is None
    torch.manual_seed(7)
    assert all(torch.equal(weight, nn.Linear(8, 8).weight) for weight in built)
    for seed, learn in enumerate(learners):
        exec(learn.code, {"learn": (replayed := make(seed))})
        assert same_weights(replayed.model, learn.model)


def test_started_work_holds_the_learner_and_hears_an_early_stop():
    learn, go = learner(), threading.Event()
    task = learn.start(lambda: (go.wait(60), learn.fit(50)))
    with pytest.raises(RuntimeError, match="busy"):
        learn.fit(1)
    learn.stop()
    go.set()
    task.wait()
    assert learn.run.status == "stopped" and not learn.busy and learn.position.step == 0


def test_the_revision_follows_every_change_and_no_look():
    learn = learner()
    for change in [
        partial(learn.fit, 1),
        learn.calibrate,
        partial(learn.model[0].requires_grad_, False),
        lambda: learn.model[4].bias.data.add_(1),
        lambda: learn.model.__setitem__(2, nn.GELU()),
        lambda: setattr(learn, "data", (points(), points(41))),
        learn.undo,
    ]:
        before = learn.revision
        learn.evaluate(), learn.check(), learn.lr_find(steps=3, on_update=lambda _: None)
        assert learn.revision == before
        change()
        assert learn.revision > before


@pytest.mark.parametrize(("planned", "asked"), [(2, 2), (5, 2)])
def test_a_change_during_the_last_validation_adds_no_epoch(planned, asked):
    def accuracy(logits, targets):
        if learn.job == "fit" and learn.position.epoch == asked - 1:
            learn.replan(asked, 0.001)
        return (logits.argmax(1) == targets).float().mean()

    learn = learner(metrics=[accuracy])
    with warnings.catch_warnings(action="ignore"):
        assert len(learn.fit(planned, 0.01).frame) == asked
    assert learn.run.status == "finished"


KNOBS = {}


class Bent(nn.Module):
    def forward(self, x):
        return F.dropout(x * KNOBS["layer"], KNOBS["dropout"], self.training)


class Samples(Dataset):
    """Its noise cannot be seeded, and it counts its reads."""

    reads = 0

    def __len__(self):
        return 48

    def __getitem__(self, i):
        self.reads += 1
        noise = KNOBS["noise"] * random.SystemRandom().random()
        return torch.arange(8.0).mul(i).sin() * KNOBS["pixels"] + noise, (i + KNOBS["labels"]) % 3


class Penalty(itk.Callback):
    def after_loss(self, learn):
        learn.step.loss = learn.step.loss + KNOBS["penalty"] * learn.step.outputs.square().mean()


@pytest.mark.parametrize(
    ("knob", "blamed"),
    [
        ("layer", "model"),
        ("dropout", "model"),
        ("loss", "loss"),
        ("pixels", "data"),
        ("labels", "data"),
        ("penalty", "callbacks"),
    ],
)
def test_the_probe_notices_what_only_code_knows(tmp_path, knob, blamed):
    def fit():
        options = {"loss": lambda o, y: KNOBS["loss"] * F.cross_entropy(o, y), "run_dir": tmp_path}
        data = DataLoader(Samples(), 16, shuffle=True), None
        (learn := point_learner(data, callbacks=[Penalty()], **options)).model[2] = Bent()
        nn.init.zeros_(learn.model[4].weight)
        return learn.fit(2, resume=True, until=1)

    KNOBS.update(layer=1, dropout=0.2, loss=1, pixels=1, labels=1, penalty=0.1)
    KNOBS["noise"] = knob == "labels"
    KNOBS["penalty"] = 1e3 if knob == "penalty" else 0.1
    assert fit() == fit()
    KNOBS[knob] *= 2
    with pytest.raises(ValueError, match=f"- {blamed}: ") as refusal:
        fit()
    assert len(refusal.value.lines) == 1


def test_a_branch_from_before_a_collapse_has_nothing_of_what_came_later():
    torch.manual_seed(0)
    batches = [(x := torch.randn(16, 4), (x[:, 0] > x[:, 1] ** 2).long()) for _ in range(10)]
    model = torch.nn.Linear(4, 2)
    learn = itk.Learner(model, (batches, batches), optimizer="sgd", progress=False)
    with pytest.warns(UserWarning, match="has collapsed"):
        learn.fit(5, lambda progress: 0.05 if progress < 0.63 else 300)
    learn.calibrate()
    learn.rewind(3)
    other = learn.branch()
    code = other.code
    with pytest.warns(UserWarning, match="has collapsed"):
        other.resume()
    assert code == learn.code and "calibrate" not in code


def test_code_says_that_a_calibration_on_other_images_is_not_captured(tmp_path):
    (learn := learner(tmp_path)).fit(1, 0.05)
    learn.calibrate(learn.train)
    for code in (learn.code, itk.Run.open(tmp_path).code):
        assert "# Not captured: learn.calibrate" in code and "learn.calibrate()" not in code
    learn.calibrate()
    assert itk.Run.open(tmp_path).code.endswith("\nlearn.calibrate()\n")


def test_weights_that_were_edited_by_hand_come_back_after_a_move():
    learn = point_learner()
    learn.fit(2, 0.01)
    for away, back in [(learn.undo, learn.redo), (lambda: learn.rewind(1), learn.redo)]:
        learn.model[4].bias.data += 1
        edited = learn.model[4].bias.clone()
        with pytest.warns(UserWarning, match=r"redo\(\) brings that edit back"):
            away()
        assert not torch.equal(learn.model[4].bias, edited)
        back()
        assert torch.equal(learn.model[4].bias, edited)

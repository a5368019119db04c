"""Undo, replan and branch are exact, with or without a folder, and `learn.code` repeats them."""

import random
import threading
import warnings

import pandas as pd
import pytest
import torch
from helpers import After, assert_same_run, point_learner, points, same_weights, tiny_cnn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

import imgtoolkit as itk


@pytest.fixture(params=["in memory", "in a folder"])
def run_dir(request, tmp_path):
    return tmp_path / "run" if request.param == "in a folder" else None


def learner(run_dir=None, **options):
    """Its loader shuffles by a generator of its own, so that a lost data position shows."""
    samples, generator = TensorDataset(*points(96, 96)[0]), torch.Generator().manual_seed(1)
    train = DataLoader(samples, 16, shuffle=True, generator=generator)
    return point_learner((train, points(41)), run_dir=run_dir, **{"ema": 0.5} | options)


def replayed(learn, fresh=None):
    exec(learn.code, {"learn": (fresh := fresh or learner()), "StepLR": StepLR})
    return fresh


def test_undo_leaves_no_trace(run_dir):
    plain, learn = learner(), learner(run_dir)
    learn.fit(1, 0.3)
    learn.undo()
    assert same_weights(learn.model, plain.model) and learn.run.status == "new"
    for each in (plain, learn):
        each.fit(4, 0.05)
    with pytest.warns(UserWarning, match=r"far worse than it began: .*learn\.undo\(\)"):
        learn.fit(2, 100.0)
    learn.fit(1, 0.01)
    learn.undo()
    learn.undo()
    assert learn.evaluate() == plain.evaluate() and len(learn.run.undone) == 3
    for each in (plain, learn):
        each.fit(2, 0.01)
    assert_same_run(learn, plain)
    assert len(learn.run.fits) == 2 and same_weights(replayed(learn).model, plain.model)


def test_undo_restores_edited_weights_best_files_and_tables_after_a_restart(tmp_path):
    learn = learner(tmp_path)
    learn.fit(1, 0.001)
    learn.model[4].bias.data += 1
    files = {name: (tmp_path / name).read_bytes() for name in ("best_loss.pt", "steps.csv")}
    before = learn.evaluate()
    learn.fit(3, 0.05)
    assert "Not captured: the weights were loaded or edited" in learn.code
    learner(tmp_path).undo()
    assert files == {name: (tmp_path / name).read_bytes() for name in files}
    (later := learner(tmp_path)).reopen()
    assert later.evaluate() == before and itk.Run.open(tmp_path).epochs == 1
    later.undo()
    assert not (tmp_path / "best_loss.pt").exists()
    with pytest.raises(ValueError, match="no fit to undo"):
        later.undo()


def test_a_stopped_fit_resumes_after_a_later_one_is_undone(run_dir):
    (whole := learner()).fit(3, lambda opt: CosineAnnealingLR(opt, 18))
    (learn := learner(run_dir)).fit(3, lambda opt: CosineAnnealingLR(opt, 18), until=(1, 2))
    learn.fit(1, 0.3)
    learn.undo()
    learn.resume()
    assert_same_run(learn, whole)


def test_a_replan_spans_the_remaining_steps_wherever_it_comes_from(run_dir):
    def replan(learn):
        learn.replan(4, itk.cosine(0.05, momentum=0.5))

    def from_a_thread(learn):
        (thread := threading.Thread(target=replan, args=[learn])).start()
        thread.join()

    (stopped := learner(run_dir)).fit(2, 0.05, callbacks=[After(8)])
    replan(stopped)
    planned = stopped.planned()
    stopped = learner(run_dir) if run_dir else stopped
    steps = stopped.resume().steps
    assert steps["lr"].tolist() == [0.05] * 8 + [itk.cosine(0.05)(i / 16) for i in range(16)]
    pd.testing.assert_frame_equal(planned, steps[8:].reset_index()[list(planned)])
    for action in (replan, from_a_thread):
        (live := learner()).fit(2, 0.05, callbacks=[After(8, action)])
        assert_same_run(live, stopped)
        assert_same_run(replayed(live), stopped)
    with pytest.raises(ValueError, match=r"is finished.*Call fit"):
        replan(stopped)


def test_a_fit_is_extended_at_its_very_end_with_growing_images(photos):
    class Extends(itk.Callback):
        def after_epoch(self, learn):
            if learn.position.epoch == 2:
                learn.replan(3, 0.01)

    def make():
        options = {"size": 16, "batch_size": 8, "progressive": [8, 12, 16], "device": "cpu"}
        data = itk.ImageData.from_folder(photos, **options)
        return itk.Learner(tiny_cnn(), data, seed=0, progress=False)

    learn, shorten = make(), After(2, lambda learn: learn.replan(2, itk.cosine(0.1)))
    assert len(learn.fit(9, 0.05, callbacks=[shorten, Extends()]).frame) == 3
    assert_same_run(replayed(learn, make()), learn)


def test_what_cannot_be_replanned_is_refused_and_changes_nothing():
    learn = learner()
    with pytest.raises(ValueError, match="no fit to replan"):
        learn.replan(3, 0.1)
    learn.fit(3, 0.1, until=2)
    with pytest.raises(ValueError, match=r"2 are done\. Pass at least 3"):
        learn.replan(2, 0.1)
    with pytest.raises(TypeError, match="torch scheduler can only begin"):
        learn.replan(4, lambda opt: StepLR(opt, 1))
    with pytest.raises(ValueError, match="not negative"):
        learn.replan(4, lambda progress: 0.5 - progress)
    assert set(learn.resume().steps["lr"]) == {0.1} and len(learn.history.frame) == 3


@pytest.mark.parametrize(
    "schedule",
    [
        lambda progress: 0.1 * (1 - progress) ** 2,
        lambda opt: StepLR(opt, 1),
        lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=24),
        lambda opt: ReduceLROnPlateau(opt, "min", 0.5, 0, 0.99),
    ],
)
def test_resume_needs_no_schedule_retyped(tmp_path, schedule):
    options = {"optimizer": "sgd", "lr_scales": {"0": 0.1}}
    (whole := learner(**options)).fit(4, schedule)
    learner(tmp_path, **options).fit(4, schedule, until=(1, 3))
    learner(tmp_path, **options).resume(until=(2, 1))
    (last := learner(tmp_path, **options)).fit(4, schedule, resume=True)
    assert_same_run(last, whole)
    assert "# Not captured: what this schedule" in last.code


def test_branches_share_a_trunk_and_nothing_else(run_dir, tmp_path):
    def alone(epochs):
        (learn := learner()).fit(9, 0.05, until=(epochs - 1, 3))
        learn.replan(epochs, itk.cosine(0.05))
        learn.resume()
        return learn

    trunk, branches = learner(run_dir), []
    trunk.fit(9, 0.05, until=(1, 3))
    branches.append(trunk.branch(run_dir and tmp_path / "short"))
    trunk.resume(until=(3, 0), callbacks=[After(15, lambda learn: branches.append(learn.branch()))])
    for epochs, branch in zip((2, 3), branches, strict=True):
        branch.replan(epochs, itk.cosine(0.05))
        branch.resume()
        assert_same_run(branch, alone(epochs))
        assert_same_run(replayed(branch), branch)
        branch.undo()
        assert same_weights(branch.model, learner().model)
    (plain := learner()).fit(9, 0.05, until=3)
    for each in (trunk, plain):
        each.fit(1, 0.01)
    assert_same_run(trunk, plain)
    if run_dir:
        assert str(run_dir) in itk.Run.open(tmp_path / "short").parent
        with pytest.raises(FileExistsError, match="another run"):
            trunk.branch(run_dir)


@pytest.mark.parametrize("saved", [False, True])
def test_a_script_that_branches_gives_the_same_when_it_is_run_again(tmp_path, saved):
    def script(*callbacks):
        trunk, scores = learner(tmp_path), []
        trunk.fit(9, 0.05, until=1, resume=True)
        for epochs in (2, 3):
            branch = trunk.branch(tmp_path / str(epochs) if saved else None)
            branch.replan(epochs, itk.cosine(0.05))
            scores.append(branch.resume(callbacks=callbacks).steps["loss"].tolist())
            scores.append(branch.evaluate())
            trunk.resume(until=epochs)
        trunk.replan(4, itk.cosine(0.05))
        return scores, trunk.resume().steps["loss"].tolist()

    with pytest.raises(ZeroDivisionError):
        script(After(15, lambda learn: 1 / 0))
    assert script() == script() and len(itk.Run.open(tmp_path).fits[0].plans) == 2
    if saved:
        assert [itk.Run.open(tmp_path / name).epochs for name in "23"] == [2, 3]
        with pytest.raises(FileExistsError, match="Choose another folder"):
            learner(tmp_path).branch(tmp_path / "2")


def test_a_divergence_can_be_replanned_undone_or_followed(run_dir):
    learn = learner(run_dir, optimizer="sgd")
    with pytest.raises(itk.DivergenceError, match="undo"):
        learn.fit(3, lambda progress: 0.01 if progress < 0.5 else 1e30)
    assert learn.run.status == "diverged" and learn.position.place == (1, 0)
    undone, followed = learn.branch(), learn.branch()
    undone.undo()
    followed.fit(1, 0.01)
    learn.replan(2, 0.01)
    assert len(learn.resume().frame) == 2 and same_weights(undone.model, learner().model)
    for each in (learn, followed):
        assert_same_run(replayed(each, learner(optimizer="sgd")), each)


@pytest.mark.parametrize("seed", range(8))
def test_any_steering_is_repeated_by_its_code(tmp_path, seed):
    rng, learn = random.Random(seed), learner(tmp_path, accumulate=1 + seed % 2)

    def place():
        return rng.choice([None, rng.randrange(3), (rng.randrange(3), rng.randrange(1, 7))])

    schedules = [0.02, itk.one_cycle(0.05), itk.warm_up(itk.cosine(0.03), 0.3)]
    actions = [
        lambda: learn.fit(rng.randrange(1, 4), rng.choice(schedules), until=place()),
        lambda: learn.fit(3, lambda opt: StepLR(opt, 1), until=place()),
        lambda: learn.resume(until=place()),
        lambda: learn.replan(learn.position.epoch + rng.randrange(1, 3), rng.choice(schedules)),
        lambda: learn.undo(),
        lambda: learn.model[0].requires_grad_(rng.random() < 0.5) and learn.fit(1, 0.01),
        lambda: setattr(learn, "mixup", rng.choice([0, 0.3])) or learn.fit(1, 0.01),
    ]
    for _ in range(12):
        with warnings.catch_warnings(action="ignore"):
            try:
                rng.choice(actions)()
            except ValueError as error:
                assert any(why in str(error) for why in ("no fit", "is finished", "differs"))
    saved = (tmp_path / "last.pt").read_bytes()
    assert_same_run(replayed(learn, learner(tmp_path, accumulate=1 + seed % 2)), learn)
    assert (tmp_path / "last.pt").read_bytes() == saved
    assert itk.Run.open(tmp_path).history.steps.equals(learn.history.steps)
    assert len(pd.read_csv(tmp_path / "steps.csv")) == len(learn.history.steps)

"""A run can be read and reopened, is never lost or misreported, and its remedies work."""

import json
import os
import shutil
import subprocess
import sys
import warnings
import weakref
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from uuid import uuid4

import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    SCRIPT_ENV,
    After,
    assert_same_run,
    noisy_folder,
    point_learner,
    points,
    same_weights,
    save,
    tiny_cnn,
)
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import CyclicLR, LambdaLR
from torch.utils.data import DataLoader, TensorDataset

import imgtoolkit as itk
from imgtoolkit.cli import main


def photo_learner(folder, run_dir, model=None, data_options=None, **options):
    data = itk.ImageData.from_folder(
        folder, size=8, batch_size=11, device="cpu", **data_options or {}
    )
    return itk.Learner(
        model or tiny_cnn(), data, run_dir=run_dir, seed=0, progress=False, **options
    )


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def test_runs_are_listed_with_what_differs(tmp_path, capsys):
    point_learner(run_dir=tmp_path / "a", note="<b>first</b>").fit(2, 0.1)
    point_learner(run_dir=tmp_path / "more/$b$", mixup=0.2).fit(2, 0.1, until=(1, 1))
    with pytest.raises(itk.DivergenceError):
        point_learner(run_dir=tmp_path / "c", optimizer="sgd").fit(2, 1e30)
    (tmp_path / "more/config.json").write_text('{"mine": 1}')
    (tmp_path / "c/config.json").write_text("{")
    table = itk.list_runs(tmp_path)
    frame = table.frame
    assert frame[["status", "epochs"]].to_numpy().tolist() == [
        ["finished", 2],
        ["diverged", 0],
        ["stopped", 1],
    ]
    assert frame["accuracy"][0] == itk.Run.open(frame["path"][0]).history.frame["accuracy"][1]
    assert {"mixup", "optimizer", "schedule", "started"} <= set(frame) and "seed" not in frame
    assert list(table.differences(["a", tmp_path / "more/$b$"])) == ["mixup"]
    assert len(table.plot([0, "more/$b$"]).axes[0].lines) == 2 and "<b>" not in table._repr_html_()
    assert "&lt;b&gt;first" in table.runs[0]._repr_html_()
    assert main(["runs", str(tmp_path)]) == 0 and "more/$b$" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError, match="list_runs"):
        itk.Run.open(tmp_path)
    (tmp_path / "empty").mkdir()
    assert itk.list_runs(tmp_path / "empty").frame.empty


def test_a_run_is_read_while_it_trains_and_after_its_process_died(tmp_path):
    script = f"""
from helpers import After, point_learner
wait = After(8, lambda _: (print(flush=True), input()))
point_learner(run_dir={str(tmp_path / "run")!r}).fit(3, 0.1, callbacks=[wait])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | SCRIPT_ENV}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        before, run = contents(tmp_path / "run"), itk.Run.open(tmp_path / "run")
        assert run.status == "running" and len(run.history.steps) == 6
        assert itk.Run.open(shutil.copytree(run.path, tmp_path / "copy")).status == "stopped"
        looking = run.learner(point_learner().model, (points(), points(41)))
        assert looking.evaluate()["accuracy"] == run.scores["accuracy"]
        with pytest.raises(FileExistsError, match="Another run is training"):
            looking.resume()
        assert contents(run.path) == before
        process.kill()
    assert itk.Run.open(run.path).status == "stopped"
    (whole := point_learner()).fit(3, 0.1)
    looking.resume(progress=False)
    assert_same_run(looking, whole)


@pytest.mark.parametrize("optimizer", ["muon", partial(SGD, lr=0.1, momentum=0.5)])
def test_a_learner_is_rebuilt_from_its_record(photos, tmp_path, optimizer):
    def script(run_dir, until=None):
        torch.manual_seed(0)
        model = itk.XResNet(1, [1], c_out=3, widths=[8], stem_stride=2, act_cls=itk.Mish)
        model.stem.requires_grad_(False)
        options = {"optimizer": optimizer, "metrics": ["f1_macro"], "ema": 0.5, "weight_decay": 0.1}
        learn = photo_learner(photos, run_dir, model, {"erase": 0.5}, **options)
        learn.fit(1, 0.01)
        model.stem.requires_grad_(True)
        learn.cutmix = 1.0
        learn.fit(2, itk.one_cycle(0.03), until=until)
        return learn

    script(tmp_path / "run", until=(1, 1))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    (learn := itk.Run.open(moved).learner(device="cpu")).resume(progress=False)
    assert_same_run(learn, script(None))
    learn.fit(1, progress=False)
    assert itk.Run.open(moved).epochs == 4


def test_a_rebuild_asks_for_exactly_what_is_missing(photos, tmp_path):
    stopping, loss = itk.EarlyStopping(), nn.CrossEntropyLoss()
    photo_learner(photos, tmp_path, loss=loss, callbacks=[stopping, After(2)]).fit(2)
    run = itk.Run.open(tmp_path)
    wanted = r"Pass model= \(the Sequential [^;]*; loss= \(CrossEntropyLoss\); "
    wanted += r"callbacks= \(EarlyStopping\)\.$"
    with pytest.raises(ValueError, match=wanted):
        run.learner()
    with pytest.raises(ValueError, match="layer 6 was Linear"):
        run.learner(tiny_cnn(4), loss=loss, callbacks=[stopping])
    assert len(run.learner(tiny_cnn(), loss=loss, callbacks=[stopping]).resume().frame) == 2


def test_a_script_that_is_run_again_sees_each_fits_own_end(tmp_path):
    class Shrinks(itk.Callback):
        def after_fit(self, learn):
            learn.model[4].weight.data *= 0.5

    def script():
        learn, seen = point_learner(run_dir=tmp_path, ema=0.5, optimizer="sgd"), []
        for lr in (0.01, 0.02, 1e30, 3.0, 0.01):
            try:
                history = learn.fit(1, lr, resume=True, callbacks=[Shrinks()] * (lr == 0.02))
            except itk.DivergenceError:
                seen.append("diverged")
            seen.append((learn.evaluate(), history.steps["loss"].tolist()))
            if lr > 1:
                learn.undo()
                seen.append(learn.evaluate())
        return seen

    with warnings.catch_warnings(action="ignore"):
        first, saved = script(), (tmp_path / "last.pt").read_bytes()
        assert script() == first and (tmp_path / "last.pt").read_bytes() == saved
    assert len(itk.Run.open(tmp_path).fits) == 3


def test_the_disk_is_bounded_and_a_state_that_was_dropped_is_trained_again(photos, tmp_path):
    def script():
        learn = photo_learner(photos, tmp_path / "run", keep_fits=2)
        for i in range(6):
            learn.fit(1, 0.01, resume=True)
            yield learn.export(tmp_path / f"{i}.safetensors").read_bytes(), learn

    exports, learners = zip(*script(), strict=True)
    assert len(list((tmp_path / "run").glob("fit-*-at-*.pt"))) == 2
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    assert tuple(export for export, _ in script()) == exports
    (learn := learners[0]).reopen()
    learn.undo()
    learn.undo()
    with pytest.raises(ValueError, match="too far back"):
        learn.undo()


def test_a_save_costs_the_same_late_in_a_run(tmp_path):
    def written():
        with open("/proc/self/io") as file:  # noqa: PTH123
            return int(file.read().split("wchar: ")[1].split()[0])

    if sys.platform != "linux":
        pytest.skip("counts the bytes that Linux says were written")
    learn, counts = point_learner(run_dir=tmp_path, checkpoint_seconds=0), []

    class Measures(itk.Callback):
        def after_step(self, learn):
            counts.append(written())

    learn.fit(1, callbacks=[Measures()])
    learn.history.step_rows += [(1.0, 0.1, 0.9, 0.5)] * 50_000
    learn.fit(1, callbacks=[Measures()])
    assert counts[-1] - counts[-2] < 1.3 * (counts[3] - counts[2])
    assert len(itk.Run.open(tmp_path).history.steps) == len(pd.read_csv(tmp_path / "steps.csv"))


class Focal(nn.Module):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, targets):
        each = F.cross_entropy(logits, targets, reduction="none")
        return ((1 - (-each).exp()) ** self.gamma * each).mean()


class Noise(itk.Callback):
    def __init__(self, size):
        self.size, self.seen = size, []

    def before_batch(self, learn):
        self.seen.append(len(self.seen))
        learn.step.inputs = [x + self.size * torch.randn_like(x) for x in learn.step.inputs]


def scaled_loss(scale):
    return lambda logits, targets: scale * F.cross_entropy(logits, targets)


class Fading(Noise):
    def after_step(self, learn):
        self.size *= 0.9


def loss_from_arguments(scale):
    args = Namespace(scale=scale, started=uuid4().hex)
    return lambda logits, targets: args.scale * F.cross_entropy(logits, targets)


def loaded(**options):
    return {"data": (DataLoader(TensorDataset(*points(96, 96)[0]), **options), points(41))}


CHANGES = {  # the name that the message gives: the Learner's options and the schedule, by version
    "optimizer.momentum": lambda i: ({"optimizer": lambda p: SGD(p, 0.1, [0.9, 0][i])}, 0.1),
    "optimizer.weight_decay": lambda i: ({"weight_decay": [0.01, 0.1][i]}, 0.1),
    "loss.weight": lambda i: ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 1, 1 + i]))}, 0.1),
    "loss.gamma": lambda i: ({"loss": Focal([1, 5][i])}, 0.1),
    "loss: its code, or a value": lambda i: ({"loss": scaled_loss(1 + i)}, 0.1),
    "loss: its code": lambda i: ({"loss": [lambda o, y: o.sum(), lambda o, y: o.mean()][i]}, 0.1),
    "loss.label_smoothing": lambda i: ({"label_smoothing": [0.1, 0.2][i]}, 0.1),
    "loss.weights": lambda i: ({"balance": bool(i)}, 0.1),
    "schedule: was CyclicLR": lambda i: ({}, lambda o: CyclicLR(o, 1e-4, [1e-3, 1e-1][i], 2)),
    "schedule: was LambdaLR": lambda i: ({}, lambda o: LambdaLR(o, lambda _: [1, 9][i])),
    "schedule: was one_cycle": lambda i: ({}, itk.one_cycle(0.1, momentum=[0.9, 0.8][i])),
    "callbacks.Noise.size": lambda i: ({"callbacks": [Noise([0.1, 0.2][i])]}, 0.1),
    "callbacks: was": lambda i: ({"callbacks": [Noise(0.1)] * i}, 0.1),
    "EarlyStopping.patience": lambda i: ({"callbacks": [itk.EarlyStopping(patience=1 + i)]}, 0.1),
    "callbacks.Fading.size": lambda i: ({"callbacks": [Fading([0.1, 0.2][i])]}, 0.1),
    "value that it reads": lambda i: ({"loss": loss_from_arguments(1 + i)}, 0.1),
    "data.batch_size": lambda i: (loaded(batch_size=16 + i), 0.1),
    "data.sampler": lambda i: (loaded(batch_size=16, shuffle=bool(i)), 0.1),
    "ema": lambda i: ({"ema": [None, 0.9][i]}, 0.1),
    "data.samples": lambda i: ({"data": ([(x + i, y) for x, y in points()], points(41))}, 0.1),
}


@pytest.mark.filterwarnings("ignore:LambdaLR")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_by_name_and_no_change_is_not(tmp_path, name):
    def fit(version):
        options, schedule = CHANGES[name](version)
        return point_learner(run_dir=tmp_path, **options).fit(2, schedule, resume=True)

    first = fit(0)
    with pytest.raises(ValueError, match=name) as refusal:
        fit(1)
    assert str(refusal.value).count("\n- ") == 1 and fit(0) == first


def test_what_training_changes_in_a_callback_is_no_change(tmp_path):
    class Fades(Noise):
        def after_epoch(self, learn):
            learn.mixup = 0

    (whole := point_learner(mixup=0.3)).fit(3, 0.1, callbacks=[Fades(0.1)])
    learn = point_learner(mixup=0.3, run_dir=tmp_path / "run")
    learn.fit(3, 0.1, callbacks=[Fades(0.1), After(8)])
    later = point_learner(mixup=0.3, run_dir=shutil.copytree(learn.run_dir, tmp_path / "copy"))
    with pytest.raises(ValueError, match=r"callbacks: was \['Fades'\]"):
        later.resume()
    later.resume(callbacks=[Fades(0.1)])
    learn.resume()
    assert_same_run(learn, whole)
    assert_same_run(later, whole)


def test_compare_refuses_other_weights_and_callbacks_and_hands_back_its_runs(tmp_path, capsys):
    def variants(scale=1.0, callbacks=()):
        def make(seed):
            learn = point_learner(seed=seed, ema=0.5, callbacks=callbacks)
            learn.model[4].weight.data *= scale
            return learn

        return {"plain": lambda seed: point_learner(seed=seed), "<ema>": make}

    kept, held = (itk.compare(variants(), 2, 0.05, 2, folder=place) for place in (tmp_path, None))
    assert "<ema>, seed 1, epoch 2/2" in capsys.readouterr().err
    for other, name in [
        (variants(0.5), "initial weights"),
        (variants(1, [After(99)]), "listeners"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)'<ema>' differs.*{name}.*another name"):
            itk.compare(other, 2, 0.05, 2, folder=tmp_path)
    itk.compare({"renamed": variants(0.5)["<ema>"]}, 2, 0.05, 1, folder=tmp_path)

    for result in (kept, held):
        run, row = result.runs["<ema>", 1], result.frame.iloc[3]
        assert run.status == "finished" and len(run.history.frame) == 2
        assert run.learner().evaluate()["loss"] == pytest.approx(row["valid_loss"])
        more = result.with_seeds(3)
        assert more.frame[:4].equals(result.frame) and more.runs["<ema>", 1] is run
    assert row["flops"] == 2 * (8 * 32 + 32 * 3) and len(itk.list_runs(tmp_path)) == 7
    assert f"{100 * more.summary['mean'][0]:.1f}% ± " in repr(more)


def test_changed_images_are_named_and_touched_or_copied_ones_are_not(tmp_path):
    folder, run_dir = noisy_folder(tmp_path / "photos"), tmp_path / "run"
    first = photo_learner(folder, run_dir).fit(2, until=1, resume=True)
    copied = shutil.copytree(folder, tmp_path / "copied", copy_function=shutil.copyfile)
    assert photo_learner(copied, run_dir).fit(2, until=1, resume=True) == first
    with pytest.raises(ValueError, match="cache: was on"):
        photo_learner(folder, run_dir, data_options={"cache": False}).fit(2, resume=True)
    save(folder / "red/3.jpg", "red", (40, 40))
    with pytest.raises(ValueError, match=r"(?s)1 replaced \(red/3.jpg\).*resume\(force=True\)"):
        photo_learner(folder, run_dir).fit(2, resume=True)
    assert len(photo_learner(folder, run_dir).resume(force=True).frame) == 2
    assert len(photo_learner(folder, run_dir).fit(2, resume=True).frame) == 2


def test_weights_that_meet_their_training_images_in_a_given_split_say_so(tmp_path):
    folder, run_dir = noisy_folder(tmp_path / "photos"), tmp_path / "run"
    (learn := photo_learner(folder, run_dir)).fit(1)
    frame = learn.data.frame.copy()
    frame.loc[frame.query("split == 'train'").index[:2], "split"] = "valid"
    given = itk.Learner(tiny_cnn(), itk.ImageData.from_dataframe(frame, size=16), progress=False)
    message = "trained on 2 of the 11 validation images.*_without_leaks"
    with pytest.warns(UserWarning, match=message):
        given.load(run_dir / "best_metric.pt")
    with pytest.warns(UserWarning, match=message):
        assert "accuracy_without_leaks" in given.fit(1).metrics
    assert len(given.valid.paths) == 11


def test_best_weights_outlive_their_checkpoints(tmp_path):
    history = point_learner(run_dir=tmp_path / "run").fit(3, 0.05)
    for name in ("last.pt", "previous.pt"):
        (tmp_path / "run" / name).unlink()
    before = contents(tmp_path / "run")
    with pytest.raises(FileExistsError, match=r"another run_dir.*learn\.load\(.*best_metric"):
        point_learner(run_dir=tmp_path / "run").fit(1, resume=True)
    (other := point_learner(run_dir=tmp_path / "other")).load(tmp_path / "run/best_metric.pt")
    assert other.evaluate()["accuracy"] == history.frame["accuracy"].max()
    assert contents(tmp_path / "run") == before and itk.Run.open(tmp_path / "run").epochs == 3


def test_each_remedy_for_a_refused_resume_works(tmp_path):
    def stopped(name, **options):
        if not (tmp_path / name).exists():
            point_learner(run_dir=tmp_path / name).fit(3, 0.1, until=1)
        return point_learner(run_dir=tmp_path / name, **options)

    with pytest.raises(FileExistsError, match=r"resume=True.*learn\.reopen\(\)"):
        stopped("a").fit(1)
    with pytest.raises(ValueError, match=r"learn\.resume\(\).*replan.*reopen\(\), then fit"):
        (learn := stopped("a")).fit(5, 0.1, resume=True)
    learn.replan(5, 0.1)
    assert len(learn.resume().frame) == 5

    with pytest.raises(ValueError, match=r"force=True"):
        (learn := stopped("b", weight_decay=0.5)).fit(3, 0.1, resume=True)
    assert len(learn.resume(force=True).frame) == 3
    assert learn.optimizer.param_groups[0]["weight_decay"] == 0.5

    with pytest.raises(ValueError, match=r"Change that back to carry on. learn\.reopen"):
        (learn := stopped("c", optimizer="sgd")).resume(force=True)
    learn.reopen()
    assert len(learn.fit(1).frame) == 2 and type(learn.optimizer).__name__ == "DecoupledSGD"


def test_a_lower_rate_follows_a_divergence(tmp_path):
    with pytest.raises(itk.DivergenceError, match="Try a lower rate"):
        point_learner(run_dir=tmp_path, optimizer="sgd").fit(2, 1e30, resume=True)
    with pytest.warns(UserWarning, match="diverged, so this one starts from its last good state"):
        first = point_learner(run_dir=tmp_path, optimizer="sgd").fit(2, 0.01, resume=True)
    assert point_learner(run_dir=tmp_path, optimizer="sgd").fit(2, 0.01, resume=True) == first


@pytest.mark.parametrize("step", [3, 12])
def test_a_deleted_folder_is_written_again(tmp_path, step):
    (whole := point_learner()).fit(2, 0.1)
    learn, delete = point_learner(run_dir=tmp_path / "run"), lambda own: shutil.rmtree(own.run_dir)
    with pytest.raises(itk.CheckpointError, match=r"moved or deleted.*learn\.resume\(\)"):
        learn.fit(2, 0.1, callbacks=[After(step, delete)])
    learn.resume()
    (later := point_learner(run_dir=tmp_path / "run")).reopen()
    assert_same_run(later, whole)


@pytest.mark.parametrize("file", ["config.json", "steps.csv", "history.jsonl"])
def test_a_damaged_small_file_does_not_cost_the_run(tmp_path, file):
    (whole := point_learner()).fit(3, 0.1)
    point_learner(run_dir=tmp_path).fit(3, 0.1, until=(1, 2))
    text = (tmp_path / file).read_text()
    (tmp_path / file).write_text(text + '{"fit": 0, "fr' if file == "history.jsonl" else "{")
    assert itk.Run.open(tmp_path).status == "stopped"
    (learn := point_learner(run_dir=tmp_path)).fit(3, 0.1, resume=True)
    assert_same_run(learn, whole)
    assert json.loads((tmp_path / "config.json").read_text())["fits"][0]["status"] == "finished"
    assert len(pd.read_csv(tmp_path / "steps.csv")) == len(itk.Run.open(tmp_path).history.steps)


def test_two_learners_never_write_over_each_other(tmp_path):
    (first := point_learner(run_dir=tmp_path)).fit(1)
    (second := point_learner(run_dir=tmp_path)).reopen()
    first.fit(1)
    first.note = "kept"
    with pytest.raises(FileExistsError, match=r"learn\.reopen"):
        second.fit(1)
    second.reopen()
    assert same_weights(second.model, first.model) and second.note == "kept"
    assert len(second.fit(1).frame) == 3


def test_a_change_inside_a_layer_is_refused_and_listed(tmp_path):
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.calls = factor, 0

        def forward(self, x):
            self.calls += 1
            return self.factor * x

    def fit(layer, name="run"):
        (learn := point_learner(run_dir=tmp_path / name)).model[2] = layer
        return learn.fit(1, resume=True)

    assert fit(Scale(2)) == fit(Scale(2))
    with pytest.raises(ValueError, match=r"model\.2\.factor: was 2 and is now 3"):
        fit(Scale(3))
    Scale.forward = lambda self, x: self.factor + x
    with pytest.raises(ValueError, match="model: its code"):
        fit(Scale(2))
    fit(nn.GELU(), "other")
    assert itk.list_runs(tmp_path).frame["layers"].tolist() == ["1 GELU", "1 Scale"]


@pytest.mark.parametrize(
    "options", [{}, {"global_pool": "avg", "fc_norm": False}, {"drop_rate": 0.2}]
)
def test_a_timm_model_is_rebuilt_only_as_the_same_network(photos, tmp_path, options):
    model = timm.create_model("test_vit", num_classes=3, **options)
    data = itk.ImageData.from_folder(photos, size=160, device="cpu")
    itk.Learner(model, data, run_dir=tmp_path, progress=False).fit(1, until=0)
    is_recorded, x = "drop_rate" not in options, torch.randn(2, 3, 160, 160)
    with nullcontext() if is_recorded else pytest.raises(ValueError, match="Pass model="):
        rebuilt = itk.Run.open(tmp_path).learner(device="cpu").model
        assert same_weights(rebuilt, model) and torch.equal(rebuilt.eval()(x), model.eval()(x))


def test_a_learner_frees_its_model_at_once():
    (learn := point_learner(ema=0.5)).fit(1)
    learn.lr_find(steps=5, on_update=lambda _: None)
    model = weakref.ref(learn.model)
    del learn
    assert model() is None

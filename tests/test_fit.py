"""What `fit` and `evaluate` compute, and what they refuse."""

import copy
import json

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import After, point_learner, points, same_weights, tiny_cnn
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import imgtoolkit as itk

AVERAGED = [f"{k}_{a}" for k in ("precision", "recall", "f1") for a in ("micro", "macro")]


def scores_of(logits, targets, names):
    batches = list(zip(logits.split(16), targets.split(16), strict=True))
    return itk.Learner(nn.Identity(), ([], batches), metrics=names, precision="fp32").evaluate()


def sklearns(true, said):
    scorers = {name: getattr(metrics, f"{name.split('_')[0]}_score") for name in AVERAGED}
    return {"accuracy": metrics.accuracy_score(true, said)} | {
        name: scorer(true, said, average=name[-5:], zero_division=0)
        for name, scorer in scorers.items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_metrics_are_scikit_learns(seed):
    torch.manual_seed(seed)
    logits, targets = torch.randn(49, 7) - 9 * torch.eye(7)[6], torch.randint(5, (49,))
    expected = sklearns(targets, logits.argmax(1)) | {
        "top3": metrics.top_k_accuracy_score(targets, logits, k=3, labels=range(7)),
        "smoothed_acc": (3 * logits).softmax(1)[range(49), targets].mean().item(),
    }
    loss = F.cross_entropy(logits, targets, label_smoothing=0.1).item()
    assert scores_of(logits, targets, list(expected)) == pytest.approx(expected | {"loss": loss})

    hot = (logits + torch.randn(49, 7) > 0).float()
    expected = sklearns(hot, logits.sigmoid() > 0.5)
    loss = F.binary_cross_entropy_with_logits(logits, hot).item()
    assert scores_of(logits, hot, list(expected)) == pytest.approx(expected | {"loss": loss})


@pytest.mark.parametrize("accumulate", [1, 3])
def test_fit_is_the_plain_loop_with_clipping_and_accumulation(accumulate):
    torch.manual_seed(0)
    model, batches = nn.Linear(8, 3), points(70)
    plain = copy.deepcopy(model)
    options = {"accumulate": accumulate, "grad_clip": 0.3, "precision": "fp32", "device": "cpu"}
    learn = itk.Learner(
        model, (batches, None), loss=F.cross_entropy, optimizer=torch.optim.SGD, **options
    )
    history, optimizer, total = learn.fit(1, 0.5), torch.optim.SGD(plain.parameters(), 0.5), 0
    for x, y in points(70, 16 * accumulate):
        optimizer.zero_grad()
        (loss := F.cross_entropy(plain(x), y)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
        total += loss.item() * len(y)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert learn.model is model and history.frame["train_loss"][0] == pytest.approx(total / 70)


def test_mixup_blends_inputs_and_targets_alike():
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda _, x, out: seen.append((x[0], out.detach())))
    batches = [(torch.eye(2), torch.arange(2))]
    options = {"mixup": 1.0, "label_smoothing": 0, "precision": "fp32", "progress": False}
    losses = itk.Learner(model, (batches, None), seed=0, **options).fit(3, 0.1).steps["loss"]
    for (mixed, outputs), loss in zip(seen[-3:], losses, strict=True):
        assert 0 < mixed[0, 0] < 1 and loss == pytest.approx(F.cross_entropy(outputs, mixed).item())


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
def test_pictures_are_learnt_with_a_last_batch_of_one(photos, tmp_path, monkeypatch, precision):
    monkeypatch.chdir(tmp_path)
    data = itk.ImageData.from_folder(photos, size=8, batch_size=8)
    model = tiny_cnn().insert(5, nn.BatchNorm1d(8))
    learn = itk.Learner(model, data, optimizer="adamw", precision=precision, seed=0, progress=False)
    assert learn.fit_one_cycle(6, 0.05).frame["accuracy"].iloc[-1] > 0.8
    assert len(data.train.indices) % 8 == 1 and model[0].weight.is_contiguous()
    assert not list(tmp_path.iterdir())


def test_several_labels_train_with_bce(photos):
    frame = itk.ImageData.from_folder(photos).frame
    frame["label"] = [[name, "warm"] if name == "red" else [name] for name in frame["label"]]
    data = itk.ImageData.from_dataframe(frame, size=8, batch_size=11)
    learn = itk.Learner(tiny_cnn(4), data, optimizer="adamw", seed=0, progress=False)
    assert learn.fit_one_cycle(12, 0.1).frame["f1_micro"].iloc[-1] > 0.8


def test_the_run_folder_and_tensorboard(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    learn = point_learner(run_dir=tmp_path, logger="tensorboard", progress=True)
    learn.fit_one_cycle(3, 0.1)
    history = learn.fit(2, 30.0)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "history.csv"), history.frame)
    assert history.frame["epoch"].tolist() == [1, 2, 3, 4, 5] and len(history.steps) == 30
    assert [
        fit["epochs"] for fit in json.loads((tmp_path / "config.json").read_text())["fits"]
    ] == [3, 2]
    assert all(
        torch.load(file, weights_only=True)["version"] == 3 for file in tmp_path.glob("*.pt")
    )
    learn.load("best_loss")
    assert learn.evaluate()["loss"] == history.frame["valid_loss"].min()
    learn.load("best_metric")
    assert learn.evaluate()["accuracy"] == history.frame["accuracy"].max()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, column in [
        ("step/lr", history.steps["lr"]),
        ("epoch/accuracy", history.frame["accuracy"]),
    ]:
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(column.tolist())
    assert "images/s" in capsys.readouterr().out and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("occupant", ["run", "history.csv"])
def test_anothers_files_are_never_overwritten(tmp_path, occupant):
    if occupant == "run":
        point_learner(run_dir=tmp_path).fit(1)
    else:
        (tmp_path / occupant).write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    with pytest.raises(FileExistsError, match="another run_dir"):
        point_learner(run_dir=tmp_path).fit(1)
    assert {file: file.read_bytes() for file in tmp_path.glob("[!.]*")} == before


def test_a_nan_names_step_and_rate_and_leaves_the_last_good_state():
    good, bad = point_learner(), point_learner()
    good.fit(1, 0.01)
    poison = After(8, lambda learn: learn.model[4].bias.data.fill_(torch.nan))
    with pytest.raises(itk.DivergenceError, match=r"step 9, with the learning rate 0\.01"):
        bad.fit(3, 0.01, callbacks=[poison])
    assert same_weights(good.model, bad.model) and len(bad.fit(1, 0.01).frame) == 2


@pytest.mark.parametrize("c_out", [1, 2, 1000])
def test_a_wrong_head_is_caught_before_training(photos, tmp_path, c_out):
    data, model = itk.ImageData.from_folder(photos, size=8), tiny_cnn(c_out)
    with pytest.raises(ValueError, match="the data has 3 classes"):
        itk.Learner(model, data, run_dir=tmp_path / "run").fit(1)
    assert same_weights(model.cpu(), tiny_cnn(c_out)) and not (tmp_path / "run").exists()


def test_a_model_that_needs_the_usual_layout_trains(photos):
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)[:, :3]

    data = itk.ImageData.from_folder(photos, size=8)
    assert len(itk.Learner(Viewing(3, 3, 3), data, progress=False).fit(1).frame) == 1


def test_a_compiled_model_takes_the_same_steps():
    def trained(compiled):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 3))
        with torch.compiler.set_stance(force_backend="aot_eager"):  # needs no C++ compiler
            itk.Learner(model, (points(), None), compile=compiled, progress=False).fit(1, 0.1)
        return model.state_dict()

    torch._dynamo.utils.counters.clear()
    torch.testing.assert_close(trained(True), trained(False))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_only_validated_epochs_count_for_stopping_plateaus_and_best_files(tmp_path):
    def plateau(optimizer):
        # No loss is ever 99% better, so every validation after the first halves the rate.
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)

    stopping = itk.EarlyStopping(patience=2, min_delta=10)
    learn = point_learner(validate_every=2, run_dir=tmp_path, callbacks=[stopping])
    history = learn.fit(9, plateau)
    assert history.frame["valid_loss"].notna().tolist() == [False, True] * 3
    rates = history.steps["lr"].iloc[::6]
    assert (rates / rates.iloc[0]).tolist() == [1, 1, 1, 1, 0.5, 0.5]
    learn.load("best_loss")
    assert learn.evaluate()["loss"] == pytest.approx(history.frame["valid_loss"].min())
    assert point_learner(validate_every=2).fit(3).frame["accuracy"].notna().tolist()[1:] == [1, 1]

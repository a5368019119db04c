"""The second stage of fine_tune, and scores that say how far they can be trusted."""

import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from helpers import After, assert_same_run, same_weights
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score
from test_fine_tune import QUIET, garments
from torch import nn

import imgtoolkit as itk
from imgtoolkit.analysis.probe import fit_probe
from imgtoolkit.experiments import adapting
from imgtoolkit.experiments.auditing import train_again

pytestmark = pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return garments(tmp_path_factory.mktemp("ten"), dict.fromkeys(itk.sample_data().classes, 30))


def learner(folder, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 12, 3, 2), nn.BatchNorm2d(12), nn.ReLU(), nn.Flatten(), nn.Linear(300, 9)
    model = nn.Sequential(nn.Sequential(*layers).requires_grad_(False), nn.Tanh(), nn.Linear(9, 10))
    model[0][4].weight[2:] = 0  # two features are too few for ten classes
    data = itk.ImageData.from_folder(folder, size=12, batch_size=16, device="cpu", pad_crop=1)
    return itk.Learner(model, data, seed=0, **QUIET | options)


ADAPTING = {"optimizer": "lora", "solve_head": True, "grad_clip": 1.0}


@pytest.mark.parametrize("until", [(0, 3), 1, (1, 15)])
def test_an_adapting_fit_resumes_exactly_and_leaves_an_ordinary_model(folder, tmp_path, until):
    whole, names = learner(folder, **ADAPTING), [*learner(folder).model.state_dict()]
    whole.fit(2, 3e-3)
    learner(folder, run_dir=tmp_path, **ADAPTING).fit(2, 3e-3, until=until)
    (later := learner(folder, run_dir=tmp_path, **ADAPTING)).resume()
    assert_same_run(later, whole)
    assert later.temperature == whole.temperature != 1
    assert [*whole.model.state_dict()] == names and not whole.model[0][0]._forward_hooks
    before = learner(folder).model[0]
    assert same_weights(whole.model[0][1], before[1]), "norms stay as they were"
    assert not torch.equal(whole.model[0][0].weight, before[0].weight)
    assert whole.evaluate()["accuracy"] == whole.history.frame["accuracy"].iloc[-1]


@pytest.mark.parametrize("passes", [2, 25])
def test_a_stop_while_either_head_is_solved_resumes_too(folder, passes):
    whole, learn = (learner(folder, **ADAPTING) for _ in range(2))
    seen, rate = [], 1e-4 * passes  # whose features are not in the cache

    def stop(*_):
        seen.append(learn.position.step == 15 and not learn.model.training)
        if sum(seen) == passes:
            learn.stop()

    with learn.model.register_forward_hook(stop):
        learn.fit(1, rate)
    assert learn.run.status == "stopped" and learn.position.step == 15
    learn.resume()
    whole.fit(1, rate)
    assert_same_run(learn, whole)


def test_a_head_that_cannot_be_solved_is_refused_before_the_first_step(folder):
    (learn := learner(folder, **ADAPTING)).model.append(nn.LogSoftmax(1))
    with pytest.raises(ValueError, match="not that of its head"):
        learn.fit(2)
    assert not learn.run.records


def test_frozen_layers_that_lora_trains_are_no_finding(folder):
    def named(**options):
        return learner(folder, **options).check().frame.to_string().count("frozen_random")

    assert named() and not named(optimizer="lora")


def test_a_sweep_and_an_undo_leave_the_adapters_as_they_were(folder):
    first, second = learner(folder, optimizer="lora"), learner(folder, optimizer="lora")
    for learn in (first, second):
        learn.fit(1, 3e-3)
    second.lr_find(steps=10, trials=False)
    second.fit(1, 0.1)
    second.undo()
    for learn in (first, third := second.branch()):
        learn.fit(1, 3e-3)
    assert same_weights(first.model, third.model)
    with pytest.raises(ValueError, match="Leave compile out"):
        first.compile = True


def test_adapting_pays_on_poor_features_and_its_code_repeats_it(folder):
    (learn := learner(folder)).fit_head()
    head = learn.predict()
    assert adapting.try_head(learn) == (True, 0) and "is kept" in adapting.adapt(learn)
    assert learn.predict().against(head).change > 0.05
    exec(learn.code, {"learn": (fresh := learner(folder))})
    assert same_weights(fresh.model, learn.model)
    learn.undo()
    assert torch.equal(learn.predict().logits, head.logits)


def test_wrong_labels_are_judged_before_adapting_and_mended_by_adapting_again(folder):
    (learn := learner(folder)).fit_head()
    before = itk.audit(learn, progress=False).frame
    adapting.adapt(learn)
    revision = learn.revision
    assert itk.audit(learn, progress=False).frame.equals(before) and learn.revision == revision
    train_again(learn)
    assert [fit.number for fit in learn.run.fits] == [2, 3] and learn.run.status == "finished"
    assert adapting.is_adapting(learn.run.fit)


class Spoils(itk.Callback):
    def after_step(self, learn):
        learn.model[0][4].bias.data += 0.5  # until tanh is flat
        learn.model[-1].bias.data[0] += 0.2  # so that the loss keeps rising


def test_a_stage_that_does_harm_is_given_up_and_undone(folder):
    (learn := learner(folder, callbacks=[Spoils()])).model[0][4].reset_parameters()
    learn.fit_head()
    head = learn.predict()
    assert "the head alone is kept" in adapting.adapt(learn, 12)
    assert learn.run.undone[0][0].position.epoch < 12
    assert torch.equal(learn.predict().logits, head.logits) and not learn.solve_head


@pytest.mark.parametrize(("step", "is_ahead"), [(1, False), (280, True)])
def test_an_interrupt_keeps_the_best_so_far(folder, step, is_ahead, monkeypatch):
    interrupt = After(step + 1, lambda _: os.kill(os.getpid(), signal.SIGINT))
    (learn := learner(folder)).fit_head()
    head, learn.callbacks = learn.predict(), [interrupt]
    monkeypatch.setattr(adapting, "in_notebook", lambda: True)
    assert "stopped" in adapting.adapt(learn, 20)
    assert len(learn.run.fits) == 1 + is_ahead and learn.predict().accuracy >= head.accuracy
    if not is_ahead:
        learn.redo()
    learn.resume()
    assert learn.run.status == "finished" and learn.predict().accuracy > head.accuracy


def test_the_verdict_is_right_more_often_than_keeping_the_higher_accuracy():
    generator, labels, ours, higher = torch.manual_seed(0), torch.arange(120) % 4, 0, 0
    for _ in range(100):
        shared, *own = torch.randn(3, 120, 4, generator=generator)
        old, new = (
            itk.Predictions(
                lead * nn.functional.one_hot(labels) + shared + noise / 2, labels, [*"abcd"]
            )
            for lead, noise in zip((2.5, 2.7), own, strict=True)
        )
        ours += adapting.gain_in_errors(new, old) >= -1
        higher += new.accuracy > old.accuracy
    assert ours >= 95 and higher <= 85


def test_wrong_labels_are_no_room_to_gain(tmp_path):
    root = garments(tmp_path, {"sandal": 100, "trouser": 100})
    for file in sorted((root / "sandal").iterdir())[:14]:
        file.rename(root / "trouser" / f"wrong-{file.name}")
    data = itk.ImageData.from_folder(root, size=12, device="cpu")
    learn = itk.Learner(nn.Sequential(nn.Flatten(), nn.Linear(432, 2)), data, **QUIET)
    learn.fit_head()
    assert adapting.try_head(learn) == (False, pytest.approx(14 / 200, abs=0.015))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "patch_size": 7, "image_size": 28}
    path = tmp_path_factory.mktemp("weights")
    Dinov2Model(Dinov2Config(num_hidden_layers=1, **sizes)).save_pretrained(path)
    BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained(path)
    return path


def test_a_folder_a_table_and_data_are_all_seen_whole_at_the_models_size(weights, tmp_path):
    for i in range(40):
        pixels = np.random.default_rng(i).integers(150, 200, (60, 120, 3), np.uint8)
        pixels[:, :12] *= i % 2
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "ab"[i % 2] / f"{i}.png")
    data = itk.ImageData.from_folder(tmp_path)
    data.manifest[["path", "label"]].to_csv(tmp_path / "labels.csv", index=False)
    for source in (tmp_path, tmp_path / "labels.csv", data):
        learn = itk.fine_tune(source, weights, **QUIET)
        assert learn.data.options.size == (28, 28) and learn.predict().accuracy == 1
        assert not any("a crop shows" in said for said in learn.data.warnings)
    assert data.options.size == 128
    chosen = itk.ImageData.from_folder(tmp_path, size=35, crop_pct=0.9, batch_size=8)
    kept = itk.fine_tune(chosen, weights, unfreeze=False, **QUIET).data
    assert (kept.options.size, kept.options.resize_mode, kept.batch_size) == (35, "crop", 8)


def test_fine_tune_says_what_each_score_was_measured_on(weights, tmp_path, capsys):
    root = garments(tmp_path / "set" / "train", {"bag": 70, "coat": 20})
    more = garments(tmp_path / "more", {"bag": 120, "coat": 70})
    for name, first in [("bag", 100), ("coat", 60)]:
        (root.parent / "test" / name).mkdir(parents=True)
        for file in sorted((more / name).iterdir())[first:]:
            shutil.move(file, root.parent / "test" / name)
    old = itk.fine_tune(root.parent, weights, unfreeze=False, device="cpu")
    said, found = capsys.readouterr().out, old.predict(old.data.test)
    low, high = binomtest(int(found.right.sum()), 30).proportion_ci(method="wilson")
    assert found.interval == pytest.approx((low, high))
    recall = balanced_accuracy_score(found.targets, found.logits.argmax(dim=1))
    assert (
        f"Test set: accuracy {found.accuracy:.1%} of 30 (95% interval {100 * low:.1f}–{high:.1%}), "
        f"mean recall by class {recall:.1%}"
    ) in said
    assert "number to quote" in said and "drawn at random" in said

    file = old.export(tmp_path / "old.safetensors")
    new = itk.fine_tune(more, file, unfreeze=False, device="cpu")
    expected = new.predict().against(old.predict(more))
    assert f"Against old.safetensors: {expected}" in capsys.readouterr().out
    assert expected.count == len(new.data.valid.indices)

    other = {"size": 24, "mean": (0.9,) * 3}  # on which the old model must not be judged
    new = itk.fine_tune(more, file, unfreeze=False, device="cpu", data_options=other)
    expected = new.predict().against(itk.load_classifier(file).evaluate(more))
    assert f"Against old.safetensors: {expected}" in capsys.readouterr().out


def test_a_review_adapts_again_or_changes_nothing_and_fine_tune_finds_its_run(weights, tmp_path):
    root, file = garments(tmp_path / "set", {"coat": 40, "shirt": 40}), tmp_path / "m.safetensors"
    options = {"run_dir": tmp_path / "run", **QUIET}
    learn = itk.fine_tune(root, weights, epochs=2, **options)
    if learn.run.undone:
        learn.redo()
    learn.fit(1, 1e-4)
    before = learn.predict(unknown=False).logits
    view = itk.review(learn, export=file)
    itk.audit(learn, progress=False).drop(learn.data.train.paths[0])

    def train():
        view.training.start()
        view.training.wait()
        assert view.training.error is None
        return view.outcome.value

    learn.callbacks = [After(3, lambda learn: learn.stop())]
    assert "Not in the model" in train() and not file.exists()
    assert len(learn.run.fits) == 3 and torch.equal(learn.predict(unknown=False).logits, before)
    learn.callbacks = []
    said = train()
    view.close()
    assert "old labels: fit 1, fit 2, fit 3." in said and "accuracy: now" in said and file.exists()
    assert learn.run.records[-1].epochs == 2
    for epochs in (2, None):
        again = itk.fine_tune(root, weights, epochs=epochs, **options)
        assert same_weights(again.model, learn.model) and len(again.run.records) == 7


def test_fine_tune_says_when_many_labels_look_wrong(tmp_path, capsys):
    root = garments(tmp_path, {"sandal": 100, "trouser": 100})
    itk.fine_tune(root, device="cpu", data_options={"size": 84})
    assert "look wrong" not in capsys.readouterr().out
    for file in sorted((root / "sandal").iterdir())[:20]:
        file.rename(root / "trouser" / f"wrong-{file.name}")
    itk.fine_tune(root, device="cpu", data_options={"size": 84})
    assert 8 <= int(re.search(r"About (\d+)% of the labels", capsys.readouterr().out)[1]) <= 12


def test_near_twins_are_scored_apart(tmp_path):
    from imgtoolkit.train.assessment import assess

    rng = np.random.default_rng(0)
    for shoot in range(100):  # whose labels cannot be told from their pixels
        scene, place = rng.integers(0, 256, (6, 6, 3)), tmp_path / "ab"[shoot % 2]
        place.mkdir(exist_ok=True)
        for _ in range(4 if shoot < 30 else 1):
            pixels = (scene + rng.normal(0, 35, scene.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(place / f"{rng.bytes(4).hex()}.png")
    data = itk.ImageData.from_folder(tmp_path, size=6, crop_pct=1, device="cpu")
    learn = itk.Learner(nn.Sequential(nn.Flatten(), nn.Linear(108, 2)), data, **QUIET)
    learn.fit_head()
    others = float(assess(learn)[1].split("accuracy is ")[1].partition("%")[0]) / 100
    assert others < learn.evaluate()["accuracy"] - 0.1


def test_every_view_of_an_accuracy_has_its_count_and_interval(folder, tmp_path, capsys):
    learn = learner(folder, run_dir=tmp_path, progress=True, metrics=["accuracy", "f1_macro"])
    learn.fit(2, 0.01)
    found, run = learn.predict(), itk.Run.open(tmp_path)
    ends = f"{100 * found.interval[0]:.1f}–{found.interval[1]:.1%})"
    views = [capsys.readouterr().out, found._repr_html_(), learn.history.html(), run._repr_html_()]
    views += map(repr, [learn.evaluate(), learn.history, run, run.history, itk.list_runs(tmp_path)])
    for view in views:
        assert f"{found.accuracy:.1%} of {len(found)} (" in view and ends in view
    assert learn.evaluate().counts == {"accuracy": len(found)}, "an F1 score is no share of images"


def test_a_wide_head_is_not_bent_by_wrong_labels():
    generator, truth = torch.manual_seed(0), torch.arange(900) % 3
    x = torch.randn(900, 40, generator=generator) + 3 * nn.functional.one_hot(truth, 40)
    x = torch.cat([x, 0.3 * torch.randn(900, 800, generator=generator)], dim=1)
    labels = torch.where(torch.arange(300) % 8 == 0, (truth[:300] + 1) % 3, truth[:300])
    plain, doubting = (
        (nn.functional.linear(x[300:], head.weight, head.bias).argmax(1) == truth[300:]).sum()
        for head in (fit_probe(x[:300], labels, 3, doubts_labels=flag) for flag in (False, True))
    )
    assert doubting > max(plain, 0.93 * 600)


def test_the_head_reads_only_the_main_features_where_the_others_mislead():
    generator, labels = torch.manual_seed(0), torch.arange(2150) % 3
    main = torch.randn(2150, 20, generator=generator) + 3 * nn.functional.one_hot(labels, 20)
    detail = torch.randn(2150, 1500, generator=generator)

    def accuracy(x, **options):
        head = fit_probe(x[:150], labels[:150], 3, **options)
        return ((x[150:] @ head.weight.T + head.bias).argmax(1) == labels[150:]).float().mean()

    x = torch.cat([main, detail], dim=1)
    assert accuracy(x, main_features=20) > max(0.94, accuracy(x) + 0.03)
    faint = torch.cat([main[:, 3:], (detail + labels[:, None] / 2) / 10], dim=1)
    assert accuracy(faint, main_features=17) > 0.94, "the detail is read where it tells"


@pytest.mark.parametrize("each", [2, 3, 12])
def test_the_right_labels_of_a_few_hard_images_are_not_doubted(each):
    for seed in range(5):
        labels = torch.arange(6 * each) % 6
        x = torch.randn(len(labels), 400, generator=torch.manual_seed(seed))
        x += 2.5 * nn.functional.one_hot(labels, 400)
        plain, doubting = (fit_probe(x, labels, 6, doubts_labels=flag) for flag in (False, True))
        assert torch.equal(plain.weight, doubting.weight)


def test_a_backbone_with_large_weights_is_adapted_as_far(folder):
    def change(factor):
        first = (learn := learner(folder)).model[0][0]
        first.weight *= factor
        learn.model[0][4].weight *= factor
        learn.model[0][1].weight /= factor**2  # about the same function as before
        before = first.weight.clone()
        learn.fit_head()
        adapting.adapt(learn, 2)
        if learn.run.undone:
            learn.redo()
        return (first.weight - before).norm() / before.norm()

    assert change(16) > change(1) / 3

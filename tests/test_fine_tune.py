"""A small folder becomes a calibrated classifier, and its wrong labels are found."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import After, assert_same_run, point_learner, points, same_weights, tiny_cnn
from PIL import Image
from torch import nn

import imgtoolkit as itk
from imgtoolkit.cli import main
from imgtoolkit.models.heads import replace_head

QUIET = {"progress": False, "device": "cpu", "precision": "fp32"}
GARMENTS = ["bag", "sandal", "trouser"]


def garments(root, counts):
    """A folder with so many of each class of the sample."""
    frame = itk.sample_data().frame
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for path in frame["path"][frame["label"] == name][:count]:
            shutil.copy(path, root / name)
    return root


def random_features(c_out=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(432, 96), nn.ReLU(), nn.Linear(96, c_out))


def learner(folder, **options):
    data = itk.ImageData.from_folder(folder, size=12, batch_size=16, device="cpu")
    return itk.Learner(random_features(len(data.classes)), data, seed=0, **QUIET | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return garments(tmp_path_factory.mktemp("garments"), dict.fromkeys(GARMENTS, 40))


@pytest.fixture(scope="module")
def export(folder, tmp_path_factory):
    torch.manual_seed(0)
    model = itk.XResNet(1, [1], c_out=3, widths=(32,), stem_stride=1)
    learn = itk.Learner(model, itk.ImageData.from_folder(folder, size=16, batch_size=16), **QUIET)
    learn.fit(4, 0.01)
    return learn.export(tmp_path_factory.mktemp("export") / "three.safetensors")


def images_seen(model):
    seen = []
    model[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    return seen


def test_a_head_fit_is_a_fit_like_any_other(folder, tmp_path):
    learn = learner(folder, run_dir=tmp_path, ema=0.9)
    row = learn.fit_head().frame.iloc[-1]
    assert row["accuracy"] > 0.85 and same_weights(learn.model[:3], random_features()[:3])
    assert learn.evaluate() == pytest.approx(
        {"loss": row["valid_loss"], "accuracy": row["accuracy"]}
    )
    learn.fit(1, 0.001)
    exec(learn.code, {"learn": (fresh := learner(folder, ema=0.9))})
    assert_same_run(fresh, learn)

    again = learner(folder, run_dir=tmp_path, ema=0.9)
    assert again.fit_head(resume=True).frame.iloc[-1].equals(row) and again.temperature != 1
    learn.undo()
    assert learn.temperature == again.temperature
    learn.undo()
    assert same_weights(learn.model, random_features()) and learn.temperature == 1


def test_each_image_is_embedded_once_also_after_a_stop_and_in_a_grown_folder(tmp_path):
    root = garments(tmp_path / "photos", dict.fromkeys(GARMENTS, 40))
    learn = learner(root)
    seen = images_seen(learn.model)
    stop = learn.model[0].register_forward_hook(lambda *_: learn.stop() if sum(seen) > 40 else None)
    learn.fit_head()
    assert learn.run.status == "stopped" and same_weights(learn.model, random_features())
    with pytest.raises(ValueError, match="no schedule to replan"):
        learn.replan(3, 0.1)
    stop.remove()
    learn.resume()
    assert learn.run.status == "finished" and 120 <= sum(seen) < 150

    Image.new("L", (28, 28), 99).save(root / "bag" / "new.png")
    seen = images_seen((later := learner(root)).model)
    later.fit_head()
    assert sum(seen) <= 21
    later.model[1].bias.data += 1
    later.fit_head()
    assert sum(seen) > 120, "other weights give other features"


def test_features_follow_an_edit_that_the_layers_do_not_show(folder):
    learn = learner(folder)
    learn.fit_head()
    learn.model.register_forward_pre_hook(lambda _, given: given[0].flip(2))
    reported = learn.fit_head().frame["valid_loss"].iloc[-1]
    assert reported == pytest.approx(learn.evaluate()["loss"], abs=1e-3)


def test_a_model_that_does_not_end_in_its_head_is_refused(folder):
    learn = learner(folder)
    learn.model.append(nn.Softmax(dim=1))
    with pytest.raises(ValueError, match="no softmax"):
        learn.fit_head()
    with pytest.raises(TypeError, match="needs an ImageData"):
        point_learner().fit_head()


def test_several_labels_get_a_head_and_an_audit(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for i, hot in enumerate(rng.integers(0, 2, (150, 3))):
        pixels = (rng.integers(0, 90, (12, 12, 3)) + 150 * hot).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{i}.png")
        hot[0] ^= i < 4
        rows.append((f"{i}.png", [name for name, has in zip("rgb", hot, strict=True) if has]))
    data = itk.ImageData.from_dataframe(
        pd.DataFrame(rows, columns=["path", "label"]), root=tmp_path, size=12
    )
    learn = itk.Learner(random_features(), data, **QUIET)
    assert learn.fit_head().frame["f1_micro"].iloc[-1] > 0.95
    found = itk.audit(learn).frame.query("issue == 'label'")
    assert {Path(path).stem for path in found["path"]} == set("0123")
    assert all(
        {*a} ^ {*b} == {"r"} for a, b in zip(found["label"], found["suggested"], strict=True)
    )


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
def test_many_images_of_a_new_class_do_not_cost_the_old_head(tmp_path):
    old = learner(garments(tmp_path / "old", {"bag": 60, "trouser": 60}))
    old.fit_head()
    replace_head(model := old.model, ["bag", "sandal", "trouser"], old.classes)
    root = garments(tmp_path / "new", {"bag": 2, "sandal": 30, "trouser": 2})
    data = itk.ImageData.from_folder(root, size=12, device="cpu")

    def old_recall(model):
        (learn := itk.Learner(model, data, balance=True, **QUIET)).fit_head()
        return learn.predict(old.data.root).accuracy

    assert old_recall(model) > old_recall(random_features()) + 0.04


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
def test_what_fine_tune_cannot_take_is_refused_with_the_way_on(export, tmp_path):
    with pytest.raises(ValueError, match=r"only the class coat.*each class that the export knows"):
        itk.fine_tune(garments(tmp_path, {"coat": 10}), export, **QUIET)
    with pytest.raises(TypeError, match="from_dataset"):
        itk.fine_tune(torch.utils.data.TensorDataset(torch.zeros(3)), export, **QUIET)


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
@pytest.mark.parametrize(
    ("added", "gone"), [({"coat": 20}, []), ({}, ["bag"]), ({"coat": 20}, ["bag"])]
)
def test_a_run_keeps_its_classes_when_the_folder_gets_others(tmp_path, added, gone):
    root = garments(tmp_path / "photos", dict.fromkeys(GARMENTS, 20))
    (learn := learner(root, run_dir=tmp_path / "run")).fit_head()
    files = sorted(root.glob("[st]*/*"))
    before = learn.predict(files).frame
    garments(root, added)
    for name in gone:
        shutil.rmtree(root / name)
    with pytest.warns(itk.DataWarning, match="other classes now"):
        again = itk.Run.open(tmp_path / "run").learner(random_features())
    assert again.classes == GARMENTS and again.predict(files).frame.equals(before)
    learn.data = itk.ImageData.from_folder(root, size=12)
    for call in (learn.evaluate, learn.calibrate, lambda: learn.predict(files)):
        with pytest.raises(ValueError, match=r"trained for the classes.*classes="):
            call()
    learn.data = itk.ImageData.from_folder(root, size=12, classes=GARMENTS, device="cpu")
    assert learn.predict(files).frame["predicted"].equals(before["predicted"])


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
def test_a_renamed_class_is_followed_through_an_undo_and_never_trained_away(tmp_path):
    root = garments(tmp_path / "photos", dict.fromkeys(GARMENTS, 20))
    learner(root, run_dir=tmp_path / "run").fit_head()
    (root / "bag").rename(root / "valise")
    garments(root, {"coat": 10})

    def reopened():
        learn = itk.Run.open(tmp_path / "run").learner(random_features())
        assert learn.classes == ["valise", *GARMENTS[1:]] and len(learn.data.frame) == 60
        return learn

    before = (learn := reopened()).predict().frame
    learn.fit_head()
    learn.undo()
    assert learn.predict().frame.equals(before) and reopened().predict().frame.equals(before)
    view = itk.review(learn, export=tmp_path / "model.safetensors")
    itk.audit(learn, progress=False).drop(next(root.glob("sandal/*")))  # which excuses no others
    (root / "sandal").rename(root / "shoe")
    view.training.start()
    view.training.wait()
    assert "no training images of sandal" in str(view.training.error)
    assert not (tmp_path / "model.safetensors").exists()
    view.close()


def test_a_second_learner_of_a_model_knows_its_classes(folder, tmp_path):
    (first := learner(folder)).fit_head()
    data = itk.ImageData.from_folder(folder, size=12, classes=GARMENTS[::-1], device="cpu")
    second = itk.Learner(first.model, data, **QUIET)
    assert second.evaluate()["accuracy"] == first.evaluate()["accuracy"] > 0.8
    other = itk.ImageData.from_folder(
        garments(tmp_path, dict.fromkeys(["coat", "dress", "shirt"], 9)), size=12
    )
    with pytest.raises(ValueError, match="trained for the classes"):
        itk.Learner(first.model, other, **QUIET).predict()


@pytest.mark.filterwarnings("ignore:This fit has collapsed")
def test_the_best_weights_start_afresh_on_other_validation_images(folder, tmp_path):
    (learn := learner(folder, run_dir=tmp_path / "run")).fit_head()
    learn.model[-1].reset_parameters()
    learn.fit(1, 1e-9)
    assert torch.load(tmp_path / "run/best_metric.pt")["scores"]["epoch"] == 1
    root = garments(tmp_path / "other", dict.fromkeys(["coat", "pullover", "shirt"], 10))
    for old, new in zip(sorted(root.iterdir()), GARMENTS, strict=True):
        old.rename(root / new)
    learn.data = itk.ImageData.from_folder(root, size=12, device="cpu")
    learn.fit(1, 1e-9)
    assert torch.load(tmp_path / "run/best_metric.pt")["scores"]["epoch"] == 3


@pytest.mark.filterwarnings("ignore:This fit has collapsed")
def test_best_weights_have_the_normalisation_of_their_own_fit(folder, tmp_path):
    (learn := learner(folder, run_dir=tmp_path)).fit_head()
    first, accuracy = learn.data, learn.evaluate()["accuracy"]
    learn.data = itk.ImageData.from_folder(folder, size=12, mean=(1, 1, 1), device="cpu")
    learn.model[-1].reset_parameters()
    learn.fit(1, 1e-9)
    with pytest.warns(UserWarning, match=r"trained with mean=\[0.485"):
        learn.load("best_metric")
    learn.data = first
    assert learn.evaluate()["accuracy"] == accuracy


def test_loaded_weights_are_not_shipped_under_another_normalisation(folder, export, tmp_path):
    data = itk.ImageData.from_folder(folder, size=16, mean=(0, 0, 0), device="cpu")
    learn = itk.Learner(itk.XResNet(1, [1], c_out=3, widths=(32,), stem_stride=1), data, **QUIET)
    with pytest.warns(UserWarning, match=r"trained with mean=\[0.485"):
        learn.load(export)
    with pytest.raises(ValueError, match="trained with mean"):
        learn.export(tmp_path / "model.safetensors")
    for call in (learn.evaluate, learn.predict, learn.calibrate):
        with pytest.raises(ValueError, match="trained with mean"):
            call()
    theirs = itk.ImageData.from_folder(folder, size=16, device="cpu").loader_for(folder)
    assert (
        learn.evaluate(theirs)["accuracy"] == itk.load_classifier(export).evaluate(folder).accuracy
    )
    learn.fit(1)
    assert learn.export(tmp_path / "model.safetensors").exists()
    learn.data = itk.ImageData.from_folder(folder, size=16, device="cpu")
    with pytest.raises(ValueError, match=r"trained with mean=\[0, 0, 0"):
        learn.evaluate()


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
def test_a_table_to_score_is_read_as_the_training_table_was(folder, tmp_path):
    files = sorted(folder.glob("*/*"))
    names = [file.parent.name for file in files]
    tags = [f"{name} worn" if name != "bag" else name for name in names]
    table = pd.DataFrame({"file": files, "label": names[::-1], "checked": names, "tags": tags})
    table.to_csv(file := tmp_path / "labels.csv", index=False)
    table[:40].to_csv(tmp_path / "bags.csv", index=False)
    for options in ({"label_column": "checked"}, {"label_column": "tags", "label_sep": " "}):
        data = itk.ImageData.from_csv(file, size=12, device="cpu", **options)
        (learn := itk.Learner(random_features(len(data.classes)), data, **QUIET)).fit_head()
        with pytest.warns(UserWarning, match="cannot describe"):
            shipped = learn.export(tmp_path / "model.safetensors")
        classifier = itk.load_classifier(shipped, random_features(len(data.classes)))
        for source in (file, tmp_path / "bags.csv", folder):
            ours, theirs = learn.evaluate(source), classifier.evaluate(source).scores
            assert ours.keys() == theirs.keys() and ours["accuracy"] == theirs["accuracy"]
        assert learn.evaluate(file)["accuracy"] > 0.8


def test_a_run_on_arrays_reopens_with_its_preprocessing(folder, export, tmp_path):
    files = sorted(folder.glob("*/*"))
    pixels, labels = np.stack([*map(Image.open, files)]), [file.parent.name for file in files]
    data = itk.ImageData.from_arrays(pixels, labels, device="cpu")
    learn = itk.fine_tune(data, export, unfreeze=False, run_dir=tmp_path, **QUIET)
    again = itk.Run.open(tmp_path).learner(data=data)
    assert torch.equal(again.predict().logits, learn.predict().logits)
    larger = itk.ImageData.from_arrays(pixels, labels, size=20)
    assert itk.Run.open(tmp_path).learner(data=larger).data.options.size == 20


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
def test_a_table_is_scored_like_its_folders(folder, export, tmp_path, capsys):
    files, classifier = sorted(folder.glob("*/*")), itk.load_classifier(export)
    table = pd.DataFrame({"file": files, "label": [file.parent.name for file in files]})
    table.to_csv(file := tmp_path / "labels.csv", index=False)
    assert classifier.evaluate(file).scores == classifier.evaluate(folder).scores
    table.assign(split=["train", "val", "test"] * 40).to_csv(file, index=False)
    with pytest.warns(itk.DataWarning, match="only its test rows"):
        assert learner(folder).predict(file).paths == [*map(str, files[2::3])]
    assert main(["evaluate", str(export), str(file), f"--report={tmp_path}/r.html"]) == 0
    assert "40 images" in capsys.readouterr().out


def test_a_cameras_names_in_another_folder_are_no_leak(tmp_path):
    files = sorted(garments(tmp_path / "all", {"bag": 20, "coat": 20}).glob("*/*"))
    for i, file in enumerate(files):
        (place := tmp_path / "ab"[i % 2] / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, place / f"IMG_{i // 2:04}{file.suffix}")
        if i % 4 == 0:
            shutil.copy(file, place / f"IMG_{i // 2:04} - Copy{file.suffix}")
    data = itk.ImageData.from_folder(tmp_path / "a", valid_fraction=0)
    assert not data.loader_for(tmp_path / "b").leaked
    shutil.copy(files[0], copy := tmp_path / "b/bag" / f"IMG_0000{files[0].suffix}")
    assert data.loader_for(tmp_path / "b").leaked == {str(copy)}


def test_a_class_is_added_and_a_scarce_one_is_not_forgotten(export, tmp_path):
    root = garments(tmp_path / "photos", {"bag": 40, "coat": 40, "sandal": 40, "trouser": 2})
    state = torch.get_rng_state()
    with pytest.warns(itk.DataWarning, match="trouser"):
        learn = itk.fine_tune(root, export, **QUIET)
    assert torch.equal(torch.get_rng_state(), state) and learn.data.options.size == (16, 16)
    test = garments(tmp_path / "more", dict.fromkeys(learn.classes, 100))
    assert (learn.predict(test).per_class["recall"] > 0.7).all()
    shutil.rmtree(root / "trouser")
    with pytest.warns(itk.DataWarning, match="knows trouser"):
        assert itk.fine_tune(root, export, **QUIET).classes == ["bag", "coat", "sandal"]


@pytest.mark.parametrize("pays", [False, True])
def test_the_better_stage_is_kept_and_a_second_call_repeats_nothing(export, tmp_path, pays):
    classes = ["coat", "pullover", "sneaker", "ankle boot", "dress"] if pays else GARMENTS[1:]
    root = garments(tmp_path / "photos", dict.fromkeys(classes, 100 if pays else 10))

    def call(epochs=8):
        with pytest.warns(itk.DataWarning, match="knows"):
            return itk.fine_tune(root, export, run_dir=tmp_path / "run", epochs=epochs, **QUIET)

    learn = call()
    accuracies = learn.history.frame["accuracy"]
    assert (len(learn.run.fits), len(learn.run.undone)) == ((2, 0) if pays else (1, 1))
    assert learn.evaluate()["accuracy"] == accuracies.iloc[-1] >= accuracies.iloc[0]
    for again in (call(), itk.Run.open(tmp_path / "run").learner()):
        assert same_weights(again.model, learn.model) and len(again.run.records) == 2
        assert again.temperature == learn.temperature != 1
        assert again.solve_head == pays and not next(again.model.parameters()).requires_grad
    if pays:
        with pytest.raises(ValueError, match="epochs"):
            call(2)
    else:
        for _ in range(2):
            assert [fit.epochs for fit in call(2).run.records] == [1, 8, 2]


@pytest.mark.filterwarnings("ignore::imgtoolkit.DataWarning")
def test_a_second_call_takes_up_a_run_that_a_review_trained_on(export, tmp_path):
    root = garments(tmp_path / "photos", dict.fromkeys(GARMENTS, 10))
    options = {"run_dir": tmp_path / "run", "unfreeze": False, **QUIET}
    (learn := itk.fine_tune(root, export, **options)).fit(1, 1e-4)
    (found := itk.audit(learn.data, model=learn.model)).drop(learn.data.train.paths[0])
    (view := itk.review(learn)).training.start()
    view.training.wait()
    view.close()
    again = itk.fine_tune(root, export, **options)
    assert len(again.run.fits) == 3 and same_weights(again.model, learn.model)
    found.drop(learn.data.train.paths[0])
    with pytest.raises(ValueError, match="holds a run that differs"):
        itk.fine_tune(root, export, **options)


def test_the_command_line_fine_tunes_dinov2_and_scores_its_export(tmp_path, capsys):
    root, file = garments(tmp_path / "a", dict.fromkeys(GARMENTS, 12)), tmp_path / "m.safetensors"
    command = ["train", str(root), "--recipe", "pretrained", "--size", "84", "--export", str(file)]
    assert main([*command, "--run-dir", str(tmp_path / "run")]) == 0
    assert main([*command, "--run-dir", str(tmp_path / "run")]) == 1
    assert "--resume" in capsys.readouterr().err
    assert main(["evaluate", str(file), str(root)]) == 0
    assert "recall" in (table := capsys.readouterr().out) and "trouser" in table
    scores = itk.load_classifier(file).evaluate(root)
    assert scores["accuracy"] > 0.9
    reopened = itk.Run.open(tmp_path / "run").learner().predict(root)
    assert reopened.frame["predicted"].equals(scores.frame["predicted"])
    assert main(["train", str(root), "--model", "resnet18.a1_in1k"]) == 1
    assert "--recipe pretrained" in capsys.readouterr().err


def test_a_head_for_thumbnails_reads_their_centre_and_spread():
    model, x = itk.pretrained_model("facebook/dinov2-small", 2).eval(), torch.randn(2, 3, 56, 84)
    plain = model.features(x)
    model.read_layout()
    states = model.body.dinov2(x, output_hidden_states=True).hidden_states
    expected = [plain]
    for block in (6, 9, 12):
        patches = model.body.dinov2.layernorm(states[block])[:, 1:]
        middle = [6 * row + column for row in (1, 2) for column in (1, 2, 3, 4)]
        expected += [patches[:, middle].mean(dim=1), patches.std(dim=1, correction=0)]
    torch.testing.assert_close(model.features(x), torch.cat(expected, 1), atol=1e-3, rtol=0)


def test_dinov2s_features_are_those_of_transformers():
    model, x = itk.pretrained_model("facebook/dinov2-small", 2).eval(), torch.randn(2, 3, 42, 56)
    theirs = model.body(x, output_hidden_states=True)
    detail = model.body.dinov2.layernorm(theirs.hidden_states[-4])[:, 1:].mean(dim=1)
    torch.testing.assert_close(model.features(x), torch.cat([theirs.logits, detail], dim=1))


def test_calibration_mends_probabilities_changes_no_answer_and_never_goes_stale(tmp_path):
    def noisy(n):
        batches = points(n, 64)
        return [(x + torch.randn(x.shape, generator=torch.manual_seed(n)), y) for x, y in batches]

    learn = point_learner((noisy(640), noisy(1000)), run_dir=tmp_path)
    learn.fit(3, 0.05)
    learn.model[4].weight.data *= 5
    before, temperature = learn.predict(test := noisy(3000)), learn.calibrate()
    after = learn.predict(test, threshold=0.6)
    assert after.calibration_error < 0.05 < 0.15 < before.calibration_error
    assert torch.equal(after.logits, before.logits) and after.temperature == temperature
    is_sure = after.frame["probability"] >= 0.6
    assert after.frame["predicted"].equals(before.frame["predicted"].where(is_sure, "unsure"))
    assert 0.1 < is_sure.mean() < 0.9 and learn.branch().temperature == temperature

    learn.fit(1, 0.01, callbacks=[After(31, lambda learn: learn.predict())])
    with pytest.warns(UserWarning, match=r"Call learn\.calibrate\(\) again"):
        assert learn.predict().temperature == 1
    (later := point_learner((noisy(640), noisy(1000)), run_dir=tmp_path)).undo()
    assert later.temperature == temperature


def test_an_export_is_calibrated_and_loads_into_a_learner(photos, tmp_path):
    data = itk.ImageData.from_folder(photos, size=16, device="cpu")
    (learn := itk.Learner(tiny_cnn(), data, **QUIET)).fit(2, 0.05)
    learn.calibrate()
    file, expected = learn.export(tmp_path / "m.safetensors"), learn.predict().probabilities
    served = itk.load_classifier(file, model=tiny_cnn(seed=1)).probabilities(data.valid.paths)
    np.testing.assert_allclose(served.to_numpy(), expected, atol=1e-5)
    (other := itk.Learner(tiny_cnn(seed=2), data, **QUIET)).load(file)
    torch.testing.assert_close(other.predict().probabilities, expected)


def test_an_audit_finds_wrong_labels_and_copies_in_every_split_and_changes_nothing(tmp_path):
    root = garments(tmp_path / "all", dict.fromkeys(GARMENTS, 90))
    for name in GARMENTS:
        for i, file in enumerate(sorted((root / name).iterdir())):
            split = "test" if i < 15 else "val" if i < 30 else "train"
            to = "bag" if name == "trouser" and i in (0, 15, 30, 31) else name
            (tmp_path / "set" / split / to).mkdir(parents=True, exist_ok=True)
            file.rename(tmp_path / "set" / split / to / f"{name}-{i}.png")
    sandals = tmp_path / "set/train/sandal"
    shutil.copy(sandals / "sandal-40.png", sandals / "twin.png")
    Image.open(sandals / "sandal-41.png").resize((56, 56)).save(tmp_path / "set/val/sandal/big.png")
    (sharp := Image.open(sandals / "sandal-42.png")).save(tmp_path / "set/val/sandal/sharp.png")
    sharp.resize((21, 21)).save(sandals / "sandal-42.png")
    with pytest.warns(itk.DataWarning, match="cop"):
        learn = learner(tmp_path / "set")
    state, found = torch.get_rng_state(), itk.audit(learn, model=learn.model)
    rows = {Path(row.path).stem: row for row in found.frame.itertuples()}
    for i, split in [(0, "test"), (15, "valid"), (30, "train"), (31, "train")]:
        row = rows.pop(f"trouser-{i}")
        assert (row.split, row.issue, row.label, row.suggested) == (
            split,
            "label",
            "bag",
            "trouser",
        )
    assert [Path(rows.pop(name).other).stem for name in ("twin", "big", "sandal-42")] == [
        "sandal-40",
        "sandal-41",
        "sharp",
    ]
    assert len(rows) <= 4 and "bag → trouser" in found._repr_html_()
    assert torch.equal(torch.get_rng_state(), state) and same_weights(
        learn.model, random_features()
    )


def test_the_default_model_trains_on_safely_and_keeps_its_sizes_through_an_export(tmp_path):
    folder = garments(tmp_path / "photos", {"coat": 14, "pullover": 14, "shirt": 14})
    learn = itk.fine_tune(folder, unfreeze=False, progress=False, device="cpu")
    assert "196×196 px (training starts at 168×168)" in repr(learn.data)
    file, solved = learn.export(tmp_path / "model.safetensors"), learn.run.scores["valid_loss"]
    learn.fit(1)
    assert learn.run.scores["valid_loss"] < solved + 0.3
    again = itk.fine_tune(folder, file, unfreeze=False, progress=False, device="cpu")
    assert repr(again.data) == repr(learn.data)

"""What weights were trained on never validates them, and a leak that is given is scored apart."""

import copy
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import heard, quietly, write
from helpers import tiny_cnn
from PIL import Image
from safetensors import safe_open

import imgtoolkit as itk

from_folder = itk.ImageData.from_folder
pytestmark = pytest.mark.filterwarnings("error:These weights were trained")


def grow(root, numbers, classes=("ant", "bee", "cow")):
    return write(root, *(f"{name}/secret{i}.png" for name in classes for i in numbers))


def digests(data, split):
    return {*data.manifest.query("split == @split")["digest"]}


def learner(data, model=None, **options):
    return itk.Learner(model or tiny_cnn(), data, progress=False, precision="fp32", **options)


@pytest.fixture
def trained(tmp_path):
    """A Learner whose folder has since grown, and had a class renamed."""
    root = grow(tmp_path / "set", range(10))
    (learn := learner(quietly(from_folder, root), run_dir=tmp_path / "run")).fit(1)
    learn.export(tmp_path / "model.safetensors")
    grow(root, range(10, 15))
    return learn


def loaded(data, file):
    (learn := learner(data)).load(file)
    return learn


def assigned(learn, data):
    learn.data = data
    return learn


WAYS = {
    "assigned": lambda old, data, _: assigned(old, data),
    "branched": lambda old, data, _: assigned(old.branch(), data),
    "same model": lambda old, data, _: learner(data, old.model),
    "its copy": lambda old, data, _: learner(data, copy.deepcopy(old.model)),
    "same folder": lambda old, data, _: learner(data, run_dir=old.run_dir),
    "reopened": lambda old, _, __: itk.Run.open(old.run_dir).learner(tiny_cnn()),
    "checkpoint": lambda old, data, _: loaded(data, old.run_dir / "last.pt"),
    "export": lambda _, data, file: loaded(data, file),
    "classifier": lambda _, data, file: learner(data, itk.load_classifier(file, tiny_cnn()).model),
}


@pytest.mark.parametrize("way", WAYS)
def test_trained_images_never_validate_in_a_grown_folder(trained, tmp_path, way):
    seen, data = digests(trained.data, "train"), quietly(from_folder, tmp_path / "set", seed=1)
    before = data.frame.copy()
    learn = WAYS[way](trained, data, tmp_path / "model.safetensors")
    assert seen & digests(data, "valid") and not seen & digests(learn.data, "valid")
    assert len(learn.valid.paths) == 9 and "accuracy_without_leaks" not in learn.evaluate()
    assert data.frame.equals(before), "the user's own object stays as it is"


def test_exports_hand_their_images_on_through_renamed_classes_and_runs(tmp_path):
    root, model = grow(tmp_path / "set", range(10)), itk.XResNet(1, [1], c_out=3, widths=(8,))
    (learn := learner(quietly(from_folder, root), model)).fit(1)
    seen, file = digests(learn.data, "train"), learn.export(tmp_path / "0.safetensors")
    shutil.move(root / "ant", tmp_path / "ant")  # the second model never sees the ants
    for turn, (old, new) in enumerate([("bee", "wasp"), ("wasp", "hornet")], 1):
        grow(root, range(10 * turn, 10 * turn + 5), [old, "cow"])
        (root / old).rename(root / new)
        with warnings.catch_warnings(action="ignore", category=itk.DataWarning):
            learn = itk.fine_tune(
                root, file, unfreeze=False, run_dir=tmp_path / f"run{turn}", progress=False
            )
        assert not seen & digests(learn.data, "valid") and len(learn.valid.paths) >= 6
        seen |= digests(learn.data, "train")
        learn = itk.Run.open(learn.run_dir).learner(learn.model)
        file = learn.export(tmp_path / f"{turn}.safetensors")
        if turn == 1:
            shutil.move(tmp_path / "ant", root / "emmet")
    with safe_open(file, "pt") as opened:
        text = opened.metadata()["imgtoolkit"]
    assert "secret" not in text and len(json.loads(text)["trained_on"]) == 8 * len(seen)


def test_a_stored_run_resumes_with_the_split_that_it_recorded(tmp_path):
    root = grow(tmp_path / "set", range(10))
    for file in [*root.glob("*/*.png")]:
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    ungrouped = heard(from_folder, root, group_pattern=False)[0]  # as the last release drew it
    whole = learner(ungrouped, seed=0).fit(2).steps["loss"].tolist()
    learner(ungrouped, seed=0, run_dir=tmp_path / "run").fit(2, until=1)
    with pytest.warns(itk.DataWarning, match="copies of training images"):
        learn = learner(quietly(from_folder, root), seed=0, run_dir=tmp_path / "run")
    assert learn.fit(2, resume=True).steps["loss"].tolist() == whole
    assert learn.valid.paths == ungrouped.valid.paths


def test_a_script_that_ends_by_training_on_everything_can_be_run_again(tmp_path):
    root = grow(tmp_path / "set", range(10))

    def script():
        learn = learner(quietly(from_folder, root), seed=0, run_dir=tmp_path / "run")
        learn.fit(1, resume=True)
        learn.data = quietly(from_folder, root, valid_fraction=0)
        assert len(learn.train.paths) == 30
        return learn.fit(1, resume=True)

    assert script().steps.equals(script().steps)


@pytest.mark.parametrize("file", ["m.safetensors", "m.onnx"])
def test_a_deep_image_on_another_scale_is_refused_by_an_export(tmp_path, file):
    def deep(name, top):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(top).integers(0, top, (16, 16))
        Image.fromarray(values.astype(np.uint16)).save(path)
        return path

    for i in range(12):
        deep(f"set/{'abc'[i % 3]}/{i}.png", 3000 + i)
    with warnings.catch_warnings(action="ignore"):
        learn = learner(quietly(from_folder, tmp_path / "set", value_range=(0, 1000)))
        classifier = itk.load_classifier(learn.export(tmp_path / file, force=True), learn.model)
    assert (
        len(classifier.predict([tmp_path / "set", deep("clipped as in training.png", 3300)])) == 13
    )
    for top in (60_000, 40):
        with pytest.raises(itk.BadImageError, match="read_image"):
            classifier.predict(path := deep("far.png", top))
        assert len(classifier.predict(itk.read_image(path, value_range=(0, top)))) == 1


def test_a_replaced_file_is_served_and_embedded_anew(tmp_path):
    root = grow(tmp_path / "set", range(10))
    learn = learner(data := quietly(from_folder, root))
    learn.fit_head(), list(data.valid)
    Image.new("RGB", (50, 20), "white").save(data.valid.paths[0])
    fresh = learner(quietly(from_folder, root))
    assert torch.equal(next(iter(data.valid))[0], next(iter(fresh.valid))[0])
    losses = [own.fit_head().frame["valid_loss"].iloc[-1] for own in (learner(data), fresh)]
    assert losses[0] == losses[1] != learn.history.frame["valid_loss"].iloc[-1]


@pytest.mark.parametrize("way", ["assigned", "reopened", "checkpoint"])
@pytest.mark.parametrize("change", ["renamed", "reordered"])
def test_each_output_keeps_its_class(trained, tmp_path, way, change):
    root, probe = tmp_path / "set", tmp_path / "set/bee/secret0.png"
    before = trained.predict([probe]).probabilities[0].tolist()
    classes = ["zebra", "bee", "cow"] if change == "renamed" else ["ant", "bee", "cow"]
    (root / "ant").rename(root / classes[0])
    learn = WAYS[way](trained, quietly(from_folder, root, classes=classes[::-1]), None)
    classifier = itk.load_classifier(learn.export(tmp_path / "new.safetensors"), tiny_cnn())
    assert classifier.probabilities(probe)[classes].iloc[0].tolist() == pytest.approx(
        before, abs=1e-3
    )
    labels = [Path(path).parent.name for path in learn.valid.paths]
    assert learn.predict().frame["label"].tolist() == labels


def test_weights_are_not_loaded_or_exported_under_other_classes(trained, tmp_path):
    file, other = (
        tmp_path / "model.safetensors",
        quietly(from_folder, grow(tmp_path / "other", range(5), "xyz")),
    )
    saved, trained.data = file.read_bytes(), other
    with pytest.raises(ValueError, match="To learn other classes, fit"):
        trained.export(file)
    with pytest.raises(ValueError, match="knows other classes"):
        loaded(other, trained.run_dir / "best_loss.pt")
    assert file.read_bytes() == saved
    trained.fit(1)
    assert itk.load_classifier(trained.export(file), tiny_cnn()).classes == [*"xyz"]
    with pytest.raises(ValueError, match=r"\.safetensors or \.onnx"):
        trained.export(tmp_path / "model.tflite")


def test_weights_that_were_reset_know_no_images(trained, tmp_path):
    trained.model.load_state_dict(tiny_cnn(seed=5).state_dict())
    data = quietly(from_folder, tmp_path / "set", seed=1)
    assert learner(data, trained.model).data is data


@pytest.mark.parametrize("fit", [lambda learn: learn.fit(1), lambda learn: learn.fit_head()])
def test_a_given_split_that_leaks_is_kept_and_scored_both_ways(tmp_path, fit):
    for split, numbers in [("train", range(8)), ("val", range(8, 12)), ("test", range(12, 16))]:
        grow(tmp_path / split, numbers)
        write(tmp_path, f"{split}/ant/x_jpg.rf.{split}.jpg")
    for split in ("val", "test"):
        shutil.copy(tmp_path / "train/bee/secret0.png", tmp_path / split / "bee/again.png")
    data, said = heard(from_folder, tmp_path)
    assert "accuracy_without_leaks" in said and len(data.valid.paths) == 14
    history = fit(learn := learner(data))

    def by_hand(found, leaks):
        right = found.frame["label"] == np.take(found.classes, found.logits.argmax(dim=1))
        return [right.mean(), right[~found.frame["path"].str.contains(leaks)].mean()]

    def both(scores):
        return pytest.approx([scores["accuracy"], scores["accuracy_without_leaks"]])

    assert by_hand(learn.predict(), "rf|again") == both(learn.evaluate())
    assert by_hand(learn.predict(), "rf|again") == both(history.frame.iloc[-1])
    with pytest.warns(itk.DataWarning, match="Test images"):
        expected = by_hand(learn.predict(data.test), "rf|again")
    assert expected == both(learn.evaluate(data.test))
    assert expected == both(learn.evaluate(tmp_path / "test"))
    classifier = itk.load_classifier(learn.export(tmp_path / "m.safetensors"), tiny_cnn())
    found = classifier.evaluate(tmp_path / "test")
    assert by_hand(found, "again") == both(found), "an export knows only the bytes"


def test_a_run_of_the_last_release_opens_although_its_folder_is_now_refused(tmp_path):
    root, classes = (
        grow(tmp_path / "set/zip", range(5), ["=ant", "bee", "unsorted"]),
        ["=ant", "bee", "unsorted"],
    )
    data = quietly(from_folder, root.parent, classes=classes)
    data.origin["arguments"]["classes"], data.origin["version"] = None, 1
    del data.origin["arguments"]["group_pattern"]
    whole = learner(data, seed=0).fit(2).steps
    learner(data, seed=0, run_dir=tmp_path / "run").fit(2, until=1)
    learn = itk.Run.open(tmp_path / "run").learner(tiny_cnn())
    pd.testing.assert_frame_equal(learn.resume().steps, whole)
    assert learn.data.manifest.equals(data.manifest) and Path(learn.data.root) == root

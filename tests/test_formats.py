"""What a release stored opens in this one. The samples in `formats/` are never regenerated."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import TESTS, points, tiny_cnn
from torch import nn

import imgtoolkit as itk

SAMPLES = TESTS / "formats"


def learner(run_dir):
    """How the samples were made: `fit(2, cosine(0.05))`, stopped after step 4, then `export`."""
    data = itk.ImageData.from_folder(SAMPLES / "pictures", size=8, batch_size=2, device="cpu")
    return itk.Learner(tiny_cnn(), data, run_dir=run_dir, seed=0, precision="fp32", progress=False)


def test_a_run_folder_of_version_1_resumes(tmp_path):
    learn = learner(shutil.copytree(SAMPLES / "run-v1", tmp_path / "run"))
    saved = pd.read_csv(SAMPLES / "run-v1/history.csv")
    for name in ("best_loss", "best_metric"):
        learn.load(name)
        assert learn.evaluate()["loss"] == pytest.approx(saved["valid_loss"][0], abs=1e-3)
    resumed = learn.fit(2, itk.cosine(0.05), resume=True)
    expected = json.loads((SAMPLES / "expected.json").read_text())
    assert resumed.steps["loss"].tolist() == pytest.approx(expected["losses"], abs=1e-3)


def test_a_run_folder_of_version_1_is_read_listed_and_finished_with_nothing_retyped(tmp_path):
    folder = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    before, run = {file: file.read_bytes() for file in folder.iterdir()}, itk.Run.open(folder)
    assert itk.list_runs(tmp_path).frame[["status", "epochs"]].values.tolist() == [["stopped", 1]]
    pd.testing.assert_frame_equal(run.history.steps, pd.read_csv(folder / "steps.csv"))
    with pytest.raises(ValueError, match=r"Pass model= .*; data= \(its ImageData or loaders\)\.$"):
        run.learner()
    learn = run.learner(tiny_cnn(seed=9), learner(None).data)
    with pytest.raises(ValueError, match="begun by an older release"):
        learn.undo()
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    expected = json.loads((SAMPLES / "expected.json").read_text())["losses"]
    assert learn.resume().steps["loss"].tolist() == pytest.approx(expected, abs=1e-3)
    learn.fit(1)
    learn.undo()
    again = learner(folder).fit(2, itk.cosine(0.05), resume=True)
    assert again == itk.Run.open(folder).history == learn.history


def linear_learner(train, **options):
    plain = {"precision": "fp32", "device": "cpu", "progress": False}
    return itk.Learner(nn.Linear(8, 3), (points(train), points(41)), **plain, **options)


def test_a_script_with_two_fits_of_version_1_resumes(tmp_path):
    """The sample was stopped after step 7. The losses are those of its release."""
    folder = shutil.copytree(SAMPLES / "two-fits-v1", tmp_path / "run")
    assert [(fit.status, fit.first_step) for fit in itk.Run.open(folder).fits] == [
        ("finished", 0),
        ("stopped", 3),
    ]
    with pytest.raises(ValueError, match=r"mixup: was 0\.2"):
        linear_learner(48, optimizer="adamw", run_dir=folder).fit(1, 0.01, resume=True)
    learn = linear_learner(48, optimizer="adamw", mixup=0.2, run_dir=folder)
    with pytest.warns(UserWarning, match="an older release kept only the last"):
        assert len(learn.fit(1, 0.01, resume=True).steps) == 3
    history = learn.fit(2, lambda opt: torch.optim.lr_scheduler.StepLR(opt, 1), resume=True)
    expected = [1.313224, 1.267556, 1.047113, 1.246542, 1.217774, 1.024761, 1.240089, 1.211461]
    assert history.steps["loss"].tolist() == pytest.approx([*expected, 1.039626], abs=1e-5)


def test_a_compare_folder_of_version_1_is_reused(tmp_path):
    folder = shutil.copytree(SAMPLES / "compare-v1", tmp_path / "compare")
    (saved,) = (pd.read_csv(file).iloc[0] for file in folder.glob("*/*/history.csv"))
    variants = {"a b": lambda: linear_learner(32, optimizer="sgd")}
    frame = itk.compare(variants, 1, itk.cosine(0.1), seeds=2, folder=folder).frame
    assert frame.loc[0, saved.index].tolist() == pytest.approx(saved.tolist(), rel=1e-12)
    assert itk.list_runs(folder).frame["status"].tolist() == ["finished"] * 2
    with pytest.raises(ValueError, match="schedule: was cosine"):
        itk.compare(variants, 1, itk.cosine(0.2), seeds=1, folder=folder)


def test_a_classifier_of_version_1_predicts_as_it_did():
    classifier = itk.load_classifier(SAMPLES / "classifier-v1.safetensors", tiny_cnn(seed=9))
    table = classifier.predict(SAMPLES / "pictures")
    expected = json.loads((SAMPLES / "expected.json").read_text())
    assert table["label"].tolist() == expected["labels"]
    assert table["probability"].tolist() == pytest.approx(expected["probabilities"], abs=1e-3)


def test_an_xresnet_of_version_1_builds_itself():
    table = itk.load_classifier(SAMPLES / "xresnet-v1.safetensors").predict(SAMPLES / "pictures")
    expected = json.loads((SAMPLES / "expected.json").read_text())
    assert table["probability"].tolist() == pytest.approx(expected["xresnet"], abs=1e-3)


@pytest.mark.parametrize("name", ["classifier-v2.safetensors", "classifier-v2.onnx"])
def test_a_classifier_of_version_2_predicts_as_it_did(name):
    classifier = itk.load_classifier(SAMPLES / name)
    found = classifier.probabilities(SAMPLES / "pictures").max(axis=1).tolist()
    expected = json.loads((SAMPLES / "classifier-v2.json").read_text())
    assert found == pytest.approx(expected, abs=1e-3) and classifier.temperature == 1.5


@pytest.mark.parametrize("name", ["classifier-v3.safetensors", "classifier-v3.onnx"])
def test_a_classifier_of_version_3_predicts_as_it_did_and_knows_its_images(name):
    found = itk.load_classifier(SAMPLES / name).evaluate(SAMPLES / "pictures")
    expected = json.loads((SAMPLES / "classifier-v3.json").read_text())
    assert found.frame["probability"].tolist() == pytest.approx(expected["chances"], abs=1e-3)
    names = (Path(path).relative_to(SAMPLES / "pictures").as_posix() for path in found.leaked)
    assert sorted(names) == expected["trained on"]


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_a_calibrated_classifier_of_version_3_still_tells_unknown_images(suffix):
    classifier = itk.load_classifier(SAMPLES / f"classifier-v3-unknown{suffix}")
    own = itk.sample_data(classes=["bag", "sandal"]).valid.paths[:3]
    found = classifier.predict([*own, torch.full((8, 8, 3), 255).byte().numpy()])
    assert [*found["label"]] == ["bag", "bag", "sandal", "unknown"]
    assert [*found["probability"][:3]] == pytest.approx([0.9457, 0.9859, 0.7380], abs=1e-3)


def test_an_export_of_version_2_says_that_it_cannot_keep_its_images_out_of_validation():
    file, data = SAMPLES / "classifier-v2.safetensors", learner(None).data
    with pytest.warns(itk.DataWarning, match="keep_split="):
        itk.Learner(itk.load_classifier(file).model, data).load(file)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_newer_versions_and_pickled_code_are_refused(tmp_path):
    learn, file = learner(None), tmp_path / "file.pt"
    torch.save({"format": "imgtoolkit-checkpoint", "version": 99}, file)
    with pytest.raises(itk.CheckpointError, match="Upgrade imgtoolkit"):
        learn.load(file)
    torch.save({"model": RunsCode(tmp_path / "ran")}, file)
    with pytest.raises(itk.CheckpointError):
        learn.load(file)
    assert not (tmp_path / "ran").exists()

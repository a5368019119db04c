"""What a release stored opens in this one. The samples in `formats/` are never regenerated."""

import json
import shutil

import pandas as pd
import pytest
import torch
from helpers import TESTS, tiny_cnn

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

"""Run folders of versions 2 and 3 open whole. Their samples in `formats/` are never regenerated."""

import json
import shutil

import pytest
from helpers import TESTS, points
from torch import nn

import imgtoolkit as itk


def test_it_is_read_resumed_and_undone(tmp_path):
    """The sample has a calibrated fit, an undone one, and one that was replanned and stopped."""
    run = itk.Run.open(shutil.copytree(TESTS / "formats/run-v2", tmp_path / "run"))
    assert (run.status, run.epochs, run.note, len(run.undone)) == ("stopped", 2, "a sample", 1)
    assert "learn.replan(3, itk.cosine(" in run.code
    learn = run.learner(nn.Linear(8, 3), (points(48), points(41)), device="cpu")
    losses = [1.34011, 1.271483, 1.039432, 1.243328, 1.170794, 0.989952, 1.123216, 1.081155]
    losses += [0.962875, 1.073607, 1.042541, 0.951497]
    assert learn.resume().steps["loss"].tolist() == pytest.approx(losses, abs=1e-5)
    learn.undo()
    assert learn.evaluate()["loss"] == pytest.approx(1.117711, abs=1e-5)
    assert learn.temperature == pytest.approx(3.507557)
    learn.load("best_loss")
    assert learn.evaluate()["loss"] == pytest.approx(1.117711, abs=1e-5)
    learn.redo()
    assert learn.history.steps["loss"].tolist() == pytest.approx(losses, abs=1e-5)


def test_version_3_is_read_resumed_and_redone(tmp_path):
    """The sample has a calibrated fit, then one that was rewound, given a lambda and stopped."""
    run = itk.Run.open(shutil.copytree(TESTS / "formats/run-v3", tmp_path / "run"))
    expected = json.loads((TESTS / "formats/run-v3.json").read_text())
    assert (run.status, run.epochs, run.note, len(run.undone)) == ("stopped", 2, "a sample", 1)
    learn = run.learner(nn.Linear(8, 3), (points(48), points(41)), device="cpu")
    assert learn.resume().steps["loss"].tolist() == pytest.approx(expected["resumed"], abs=1e-5)
    learn.redo(run.undone[0][0])
    assert learn.evaluate()["loss"] == pytest.approx(expected["left"], abs=1e-5)
    learn.undo()
    assert learn.temperature == pytest.approx(expected["temperature"])

"""Runs on disks that behave otherwise: Windows' refusals and missing locks, both injected."""

import errno
import io
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from helpers import After, assert_same_run, point_learner, save, tiny_cnn

import imgtoolkit as itk
from imgtoolkit.cli import main
from imgtoolkit.core import files


@pytest.fixture
def held(monkeypatch):
    """By file name, how many more tries to change the file are refused, if it exists."""
    refusals = Counter()

    def refuse(*paths):
        for path in map(Path, paths):
            if refusals[path.name] > 0 and path.exists():
                refusals[path.name] -= 1
                raise PermissionError(errno.EACCES, "Access is denied", str(path))

    def guard(name, changed):
        method = getattr(Path, name)

        def guarded(*arguments, **keywords):
            refuse(*changed(*arguments))
            return method(*arguments, **keywords)

        monkeypatch.setattr(Path, name, guarded)

    guard("replace", lambda *both: both)
    guard("unlink", lambda path, *_: [path])
    guard("open", lambda path, mode="r", *_: [path] * (mode[0] in "wa"))
    clock = Mock(monotonic=Mock(side_effect=(tick / 4 for tick in range(10**6))))
    monkeypatch.setattr(files, "time", clock)
    return refusals


@pytest.mark.parametrize("name", ["history.csv", "steps.csv", "config.json"])
def test_a_file_that_stays_open_lags_behind_and_catches_up(name, held, tmp_path):
    learn = point_learner(run_dir=tmp_path)
    hold = After(7, lambda _: held.update({name: 10**6}))
    with pytest.warns(UserWarning, match=f"{name} is open in another program") as said:
        learn.fit(4, 0.01, callbacks=[hold])
    assert len(said) == 1 and learn.run.status == "finished"
    held.clear()
    learn.fit(1, 0.01)
    assert len(pd.read_csv(tmp_path / "history.csv")) == 5
    assert len(pd.read_csv(tmp_path / "steps.csv")) == 30
    assert len(itk.Run.open(tmp_path).fits) == 2 and not [*tmp_path.glob("*.partial")]


@pytest.mark.filterwarnings("error")
def test_a_moments_hold_on_any_file_is_waited_out(held, tmp_path):
    class Scanner(itk.Callback):
        def after_step(self, learn):
            for file in tmp_path.iterdir():
                held[file.name] = 2

    learn, expected = point_learner(run_dir=tmp_path), point_learner()
    for own in (learn, expected):
        own.fit(2, 0.01, callbacks=[Scanner()])
        own.fit(2, 0.01, callbacks=[Scanner()])
        own.undo()
    assert_same_run(learn, expected)
    pd.testing.assert_frame_equal(itk.Run.open(tmp_path).history.steps, expected.history.steps)
    assert len(pd.read_csv(tmp_path / "history.csv")) == 2


def test_a_checkpoint_that_stays_open_is_named_and_the_fit_goes_on_afterwards(held, tmp_path):
    learn, expected = point_learner(run_dir=tmp_path), point_learner()
    with pytest.raises(itk.CheckpointError, match=r"last\.pt.*Close any program"):
        learn.fit(3, 0.01, callbacks=[After(7, lambda _: held.update({"last.pt": 10**6}))])
    held.clear()
    learn.resume()
    expected.fit(3, 0.01)
    assert_same_run(learn, expected)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_a_disk_without_locks_trains_and_keeps_a_second_run_out(code, tmp_path, monkeypatch):
    def intrude(_):
        with pytest.raises(FileExistsError, match="Another run is training"):
            point_learner(run_dir=tmp_path).fit(2, 0.01, resume=True)

    point_learner(run_dir=tmp_path).fit(1, 0.01)  # on a machine whose mount has locks
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    learn = point_learner(run_dir=tmp_path)
    learn.reopen()
    learn.fit(1, 0.01, callbacks=[After(8, intrude)])
    assert len(itk.Run.open(tmp_path).fits) == 2 and not [*tmp_path.glob("*-held")]


def test_predictions_go_to_a_file_as_utf_8(photos, tmp_path, monkeypatch):
    data = itk.ImageData.from_folder(photos, size=16)
    model = itk.Learner(tiny_cnn(), data).export(tmp_path / "model.onnx", force=True)
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["predict", str(model), str(save(tmp_path / "猫 é.png"))]) == 0
    out.flush()
    assert "猫 é.png".encode() in out.buffer.getvalue()

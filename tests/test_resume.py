"""A broken run ends on the weights of an unbroken one, bit for bit. All run on the CPU."""

import os
import shutil
import signal

import pandas as pd
import pytest
import torch
from helpers import (
    SCRIPT_ENV,
    TESTS,
    After,
    assert_same_run,
    point_learner,
    points,
    python,
    tiny_cnn,
)
from programs.train import train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import imgtoolkit as itk


def run_script(*arguments, status):
    env = os.environ | SCRIPT_ENV
    return python(TESTS / "programs/train.py", *arguments, status=status, env=env)


@pytest.fixture(scope="module")
def unbroken(photos):
    return train(photos, None)


@pytest.mark.parametrize(
    ("accident", "count", "status", "message"),
    [
        ("kill", 13, -signal.SIGKILL, ""),
        ("last.pt", 1, -signal.SIGKILL, ""),
        ("last.pt", 11, -signal.SIGKILL, ""),
        ("previous.pt", 21, -signal.SIGKILL, ""),
        ("history.csv", 32, -signal.SIGKILL, ""),
        ("interrupt", 22, -signal.SIGINT, "resume=True"),
        ("full", 15, 1, "Is the disk full?"),
    ],
)
def test_a_process_meets_with_an_accident(
    photos, unbroken, tmp_path, accident, count, status, message
):
    assert message in run_script(photos, tmp_path, accident, count, status=status)
    assert_same_run(train(photos, tmp_path), unbroken)
    assert len(pd.read_csv(tmp_path / "history.csv")) == 3 and not list(tmp_path.glob(".*partial"))


def test_a_damaged_checkpoint_names_the_way_back(photos, unbroken, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(photos, tmp_path, [After(14, lambda _: 1 / 0)])
    (last := tmp_path / "last.pt").write_bytes(last.read_bytes()[:-500])
    with pytest.raises(itk.CheckpointError, match=r"last\.pt is damaged.*previous\.pt"):
        train(photos, tmp_path)
    last.unlink()
    assert_same_run(train(photos, tmp_path), unbroken)


def shuffling_loader(kind):
    samples = TensorDataset(*points(96, 96)[0])
    if kind == "chunks":
        return DataLoader(samples, 8, sampler=itk.ChunkedRandomSampler(samples, 44))
    generator = torch.Generator().manual_seed(1) if kind == "own generator" else None
    return DataLoader(samples, 16, shuffle=True, generator=generator)


@pytest.mark.parametrize("step", [4, 6, 9])
@pytest.mark.parametrize(
    ("kind", "optimizer", "schedule"),
    [
        ("global generator", "adamw", itk.one_cycle(0.05)),
        ("own generator", "sgd", lambda opt: torch.optim.lr_scheduler.StepLR(opt, 1)),
        ("chunks", "muon", 0.01),
    ],
)
def test_any_loader_optimiser_and_scheduler_resume(tmp_path, kind, optimizer, schedule, step):
    def learner(run_dir):
        data = (shuffling_loader(kind), points(41))
        return point_learner(data, optimizer=optimizer, run_dir=run_dir)

    (whole := learner(None)).fit(3, schedule)
    assert len(learner(tmp_path).fit(3, schedule, callbacks=[After(step)]).steps) == step
    (resumed := learner(tmp_path)).fit(3, schedule, resume=True)
    assert_same_run(resumed, whole)


def test_resuming_something_else_says_what_differs(photos, tmp_path):
    def fit(model=None, folder=photos, schedule=0.01):
        data = itk.ImageData.from_folder(folder, size=8, device="cpu")
        learn = itk.Learner(model or tiny_cnn(), data, run_dir=tmp_path / "run", progress=False)
        return learn.fit(2, schedule, resume=True, callbacks=[After(1)])

    fit()
    (other := tiny_cnn())[2] = nn.ReLU()
    with pytest.raises(ValueError, match=r"layer 2 was Mish\(\) and is now ReLU"):
        fit(model=other)
    with pytest.raises(ValueError, match=r"schedule: was constant\(0.01\) and is now cosine"):
        fit(schedule=itk.cosine(0.01))
    moved = shutil.copytree(photos, tmp_path / "moved")
    (moved / "red").rename(moved / "rose")
    with pytest.raises(ValueError, match=r"classes: was .*'red'.* is now .*'rose'"):
        fit(folder=moved)
    (moved / "rose").rename(moved / "red")
    assert len(fit(folder=moved).frame) == 2

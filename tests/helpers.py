"""Small data sets, models and processes that several test files use."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import imgtoolkit as itk

TESTS = Path(__file__).parent
# For a script that imports these helpers. It runs on the CPU, where results are exact.
SCRIPT_ENV = {
    "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]),
    "CUDA_VISIBLE_DEVICES": "",
}
RAW = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def save(path, colour="red", size=(12, 12)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def touch_pictures(root, *names):
    for name in names:
        save(root / name)
    return root


def numbered_folder(root, n_train, n_valid):
    """Picture `i` is of class `i % 3`, and its red value is `i`."""
    for i in range(n_train + n_valid):
        save(root / ("train" if i < n_train else "val") / str(i % 3) / f"{i:03}.png", (i, 0, 0))
    return root


def numbers_in(x):
    """Which numbered pictures a batch shows, if it was loaded with `RAW`."""
    return (x[:, 0].flatten(1).median(1).values * 255).round().long().tolist()


def noisy_folder(root, per_class=14):
    """Three classes of tinted noise."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / name).mkdir(parents=True)
        for i in range(per_class):
            pixels = rng.integers(0, 200, (30 + i, 40, 3), np.uint8)
            pixels[..., channel] += 25
            Image.fromarray(pixels).save(root / name / f"{i}.jpg")
    return root


def tiny_cnn(c_out=3, seed=0):
    """Has dropout and BatchNorm, so that a lost generator or buffer shows."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.BatchNorm2d(8),
        itk.Mish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8, c_out),
    )


def points(n=96, batch_size=16, classes=3):
    """Batches in which the class is the largest of the first features."""
    x = torch.randn(n, 8, generator=torch.Generator().manual_seed(n))
    return list(zip(x.split(batch_size), x[:, :classes].argmax(1).split(batch_size), strict=True))


def point_learner(data=None, *, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3)
    )
    options = {"progress": False, "precision": "fp32", "device": "cpu"} | options
    return itk.Learner(model, data or (points(), points(41)), seed=seed, **options)


def same_weights(first, second):
    a, b = (m if isinstance(m, dict) else m.state_dict() for m in (first, second))
    return list(a) == list(b) and all(torch.equal(a[name], b[name]) for name in a)


def assert_same_run(learn, expected):
    assert same_weights(learn.model, expected.model)
    pd.testing.assert_frame_equal(learn.history.steps, expected.history.steps, check_exact=True)
    ours, theirs = (run.history.frame.drop(columns="seconds") for run in (learn, expected))
    pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


def python(*arguments, status=0, **options):
    """Run Python in a process of its own, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr if status else done.stdout


class Logs(list):
    """A logger that keeps what it is sent."""

    def add_scalar(self, tag, value, step):
        self.append((tag, value, step))


class After(itk.Callback):
    """Calls `action(learn)` after one step."""

    def __init__(self, step, action=itk.Learner.stop):
        self.step, self.action = step, action

    def after_step(self, learn):
        if len(learn.history.step_rows) == self.step:
            self.action(learn)

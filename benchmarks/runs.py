"""What keeping and reading runs costs: listing many, saving late in a long one, and the disk."""

import shutil
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from common import hardware, in_turns
from torch import nn

import imgtoolkit as itk


def xresnet_run(folder: Path) -> itk.Learner:
    batches = [(torch.randn(4, 3, 32, 32), torch.arange(4))]
    learn = itk.Learner(itk.xresnet18(c_out=10), (batches, batches), run_dir=folder, progress=False)
    learn.fit(2)
    return learn


def gigabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e9


def seconds_per_save(folder: Path, earlier_steps: int) -> float:
    """Of a small model, so that the history's share shows. The earlier steps are made up."""
    batches, ends = [(torch.randn(4, 8), torch.arange(4))] * 40, []

    class Clock(itk.Callback):
        def after_step(self, learn):
            ends.append(time.perf_counter())

    learn = itk.Learner(nn.Linear(8, 4), (batches, batches), run_dir=folder, progress=False)
    learn.fit(1)
    learn.history.step_rows += map(tuple, torch.rand(earlier_steps, 4).double().tolist())
    learn.checkpoint_seconds = 0
    learn.fit(1, callbacks=[Clock()])
    return statistics.median(b - a for a, b in pairwise(ends))


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        learn = xresnet_run(root / "one")
        for i in range(200):  # a listing reads no checkpoint, so none is copied
            shutil.copytree(root / "one", root / f"many/{i}", ignore=shutil.ignore_patterns("*.pt"))
        (seconds,) = in_turns({"list": lambda: repr(itk.list_runs(root / "many"))}, 5).values()
        print(
            f"Listing 200 runs: {statistics.median(seconds):.2f} s (slowest {max(seconds):.2f} s)"
        )
        for steps in (0, 200_000):
            print(
                f"A save after {steps:,} steps: {seconds_per_save(root / str(steps), steps):.3f} s"
            )
        for fits in range(1, 21):
            if fits in (1, 2, 12, 20):
                print(f"XResNet-18 with Ranger after {fits} fits: {gigabytes(root / 'one'):.2f} GB")
            learn.fit(1)

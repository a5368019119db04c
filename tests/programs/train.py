"""A user's training script, which can meet with an accident: FOLDER RUN_DIR [ACCIDENT COUNT]."""

import os
import resource
import signal
import sys
from pathlib import Path

import torch
from helpers import After, tiny_cnn

import imgtoolkit as itk


def train(folder, run_dir, callbacks=()):
    images = {"size": 16, "progressive": [8, 16], "erase": 0.3}
    data = itk.ImageData.from_folder(folder, batch_size=4, device="cpu", **images)
    options = {"seed": 0, "mixup": 0.2, "checkpoint_seconds": 0, "progress": False}
    learn = itk.Learner(tiny_cnn(), data, run_dir=run_dir, callbacks=callbacks, **options)
    learn.fit(1, 0.01, resume=True)
    learn.fit_one_cycle(2, 0.05, resume=True)
    return learn


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))


def die_at_rename(name, count):
    """Die just before a save gives a file this name for the `count`th time."""
    renames = []

    def watch(event, arguments):
        if event == "os.rename" and Path(arguments[1]).name == name:
            renames.append(arguments)
            if len(renames) == count:
                die()

    sys.addaudithook(watch)


if __name__ == "__main__":
    folder, run_dir, accident, count = [*sys.argv[1:], "", 0][:4]
    actions = {
        "kill": die,
        "interrupt": lambda _: signal.raise_signal(signal.SIGINT),
        "full": fill_disk,
    }
    rank = os.environ.get("RANK", "0")
    if "." in accident:
        die_at_rename(accident, int(count))
    strikes = accident in actions and rank == str(int(os.environ.get("WORLD_SIZE", 1)) - 1)
    learn = train(folder, run_dir, [After(int(count), actions[accident])] if strikes else [])
    result = {"model": learn.model.state_dict(), "scores": learn.evaluate()}
    result["paths"] = learn.predict().paths
    torch.save(result, f"{run_dir}-rank{rank}.pt")

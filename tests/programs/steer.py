"""A script that steers its run, and can be killed after a step: RUN_DIR [STEP].

Under torchrun each process takes every other batch; alone, it takes them two at a time.
"""

import os
import signal
import sys

import torch
import torch.nn.functional as F
from helpers import After, points
from torch import nn

import imgtoolkit as itk

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, targets):
        return F.cross_entropy(self.scale * logits, targets)


class Penalty(itk.Callback):
    """Its state is each process's own."""

    def before_fit(self, learn):
        self.total = 0.0

    def after_loss(self, learn):
        self.total += learn.step.inputs[0].sum().item()
        learn.log("size", size := learn.step.outputs.square().mean())
        learn.step.loss = learn.step.loss + 0.1 * size

    def after_backward(self, learn):
        learn.log("norm", learn.model.weight.grad.norm())

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def learner(run_dir):
    torch.manual_seed(0)
    data = (points(128)[RANK::RANKS], points(41)[RANK::RANKS])
    options = {"optimizer": "adamw", "ema": 0.5, "seed": 0, "accumulate": 4 // RANKS}
    options |= {"precision": "fp32", "device": "cpu", "checkpoint_seconds": 0, "progress": False}
    model, callbacks = nn.Linear(8, 3), [Penalty()]
    return itk.Learner(
        model, data, loss=Tempered(), callbacks=callbacks, run_dir=run_dir, **options
    )


def replan_on_one_rank(learn):
    if RANK == RANKS - 1:
        learn.replan(5, itk.cosine(0.1))


def steer(run_dir, kill_at=None):
    learn, kill = learner(run_dir), After(kill_at, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    learn.fit(3, 0.05, resume=True, callbacks=[After(3, replan_on_one_rank), kill])
    total = learn.callbacks[0].total
    learn.fit(1, 0.1, resume=True)
    learn.undo()
    learn.fit(4, 0.01, resume=True, until=1)
    (branch := learn.branch()).replan(2, itk.cosine(0.01))
    branch.resume()
    exec(branch.code, {"learn": (replay := learner(None))})
    return {
        "model": branch.model.state_dict(),
        "replayed": replay.model.state_dict(),
        "total": total,
        "scale": branch.loss.scale.item(),
        "steps": torch.tensor(branch.history.steps.to_numpy()),
        "scores": branch.evaluate(),
    }


if __name__ == "__main__":
    torch.save(steer(sys.argv[1], *map(int, sys.argv[2:])), f"{sys.argv[1]}-rank{RANK}.pt")

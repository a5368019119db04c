"""What a fit's own code changes as it goes is saved, restored and undone with the weights."""

import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, point_learner, same_weights
from torch import nn

import imgtoolkit as itk


class Unfreezes(itk.Callback):
    def before_fit(self, learn):
        learn.model[0].requires_grad_(learn.position.epoch > 0)

    def after_epoch(self, learn):
        learn.model[0].requires_grad_(True)


class MoreDropout(itk.Callback):
    def after_epoch(self, learn):
        learn.model[3].p += 0.1


class EndsMixup(itk.Callback):
    def after_epoch(self, learn):
        learn.mixup = 0


class Counts(itk.Callback):
    """It has state, but no state_dict."""

    def __init__(self):
        self.steps, self.mean, self.lock = 0, torch.zeros(3), threading.Lock()

    def after_loss(self, learn):
        self.steps += 1
        self.mean = 0.9 * self.mean + 0.1 * learn.step.outputs.detach().mean(0)
        drift = (learn.step.outputs - self.mean).square().mean()
        learn.step.loss = learn.step.loss + 0.01 * self.steps * drift


KINDS = [Unfreezes, MoreDropout, EndsMixup, Counts]


def learner(kind, run_dir=None):
    return point_learner(callbacks=[kind()], mixup=0.3, run_dir=run_dir)


@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_and_branches_exactly(tmp_path, kind):
    (whole := learner(kind)).fit(3, 0.05)
    (first := learner(kind, tmp_path)).fit(3, 0.05, until=(1, 2))
    (branch := first.branch()).resume()
    (later := learner(kind, tmp_path)).fit(3, 0.05, resume=True)
    assert_same_run(branch, whole)
    assert_same_run(later, whole)


@pytest.mark.parametrize("kind", KINDS)
def test_undo_and_a_sweep_leave_no_trace_of_it(kind):
    plain, learn = learner(kind), learner(kind)
    for each in (plain, learn):
        each.fit(1, 0.05)
    learn.fit(2, 0.05)
    learn.undo()
    learn.lr_find(steps=10, trials=False)
    for each in (plain, learn):
        each.fit(1, 0.05)
    assert_same_run(learn, plain)


def test_a_loss_with_a_running_mean_resumes(tmp_path):
    class Relative(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("usual", torch.ones(()))

        def forward(self, logits, targets):
            loss = F.cross_entropy(logits, targets)
            if self.training:
                self.usual.lerp_(loss.detach(), 0.1)
            return loss / self.usual.clone()

    (whole := point_learner(loss=Relative())).fit(3, 0.05)
    point_learner(loss=Relative(), run_dir=tmp_path).fit(3, 0.05, until=(1, 2))
    (later := point_learner(loss=Relative(), run_dir=tmp_path)).resume()
    assert same_weights(later.model, whole.model)

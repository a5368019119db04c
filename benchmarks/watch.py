"""What `watch=True` adds to a fit, in CPU time: `python benchmarks/watch.py`.

Steps with and without a reading alternate within one fit, so a drifting machine hits both alike.
"""

import statistics
import time

import timm
import torch
from common import hardware
from torch import nn

import imgtoolkit as itk
from imgtoolkit.train import fit
from imgtoolkit.train.callbacks.watching import is_watched

STEPS = 200  # of the fit for which the share is given


def small_cnn():
    blocks = [(nn.Conv2d(a, b, 3, 2), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(3, 16), (16, 32)]]
    return nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


MODELS = {
    "Two convolutions, 32 px": (small_cnn, 32, 32, 200),
    "XResNet-18, 64 px": (lambda: itk.xresnet18(c_out=10), 64, 32, 14),
    "ViT-Tiny, 64 px": (
        lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, num_classes=10),
        64,
        32,
        14,
    ),
}


class Clock(itk.Callback):
    def before_fit(self, learn):
        self.times = []

    def after_step(self, learn):
        self.times.append(time.process_time())


def main():
    print(hardware())
    share = sum(is_watched(step, STEPS) for step in range(STEPS)) / STEPS
    fit.is_watched = lambda step, steps: step % 2 == 0
    for name, (make, size, batch, steps) in MODELS.items():
        batches = [(torch.randn(batch, 3, size, size), torch.randint(10, (batch,)))] * steps
        clock = Clock()
        itk.Learner(make(), (batches, None), watch=True, callbacks=[clock], progress=False).fit(1)
        took = [b - a for a, b in zip(clock.times, clock.times[1:], strict=False)]
        plain, read = statistics.median(took[2::2]), statistics.median(took[1::2])
        print(
            f"{name}: a step takes {plain * 1e3:.1f} ms, and {read * 1e3:.1f} ms with a reading: "
            f"{(read / plain - 1) * share:.1%} of a fit of {STEPS} steps"
        )


if __name__ == "__main__":
    main()

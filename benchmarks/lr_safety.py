"""Does a fit at the suggested learning rate ever diverge? Each seed draws a small task."""

import argparse
import math
import random
import warnings
from collections import Counter

import numpy as np
import torch
from common import hardware
from torch import nn

import imgtoolkit as itk


def model_of(rng, classes):
    act, width = rng.choice([nn.ReLU, itk.Mish, nn.GELU]), rng.choice([8, 16])
    kind = rng.choice(["xresnet", "deep xresnet", "cnn", "cnn without norms", "mlp", "linear"])
    if "xresnet" in kind:
        depths = [2, 2, 2, 2] if "deep" in kind else [1, 1]
        options = {"widths": [width] * len(depths), "act_cls": act, "stem_stride": 4}
        return kind, itk.XResNet(1, depths, c_out=classes, **options)
    if "cnn" in kind:
        norm = nn.BatchNorm2d if kind == "cnn" else nn.Identity
        body = [nn.Conv2d(3, width, 3, 2, 1), norm(width), act()]
        body += [nn.Conv2d(width, width, 3, 2, 1), norm(width), act(), nn.Flatten()]
        return kind, nn.Sequential(*body, nn.Linear(16 * width, classes))
    hidden = [nn.Linear(768, 32), act(), nn.Linear(32, 32), act()] * (kind == "mlp")
    return kind, nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32 if hidden else 768, classes))


def task(seed):
    """A description, a Learner and the shape of its schedule."""
    rng, pick = random.Random(seed), np.random.default_rng(seed)
    classes, each = rng.choice([2, 3, 10]), rng.choice([5, 16, 16, 60])
    names = rng.sample(SAMPLE.classes, classes)
    paths = [p for n in names for p in SAMPLE.frame["path"][SAMPLE.frame["label"] == n][:each]]
    images, labels = np.stack([*map(itk.read_image, paths)]), np.arange(classes).repeat(each)
    if rng.random() < 0.25:  # tinted noise, which is learnt at once
        images = pick.integers(0, 128, images.shape, np.uint8)
        images[np.arange(len(labels)), ..., labels % 3] += 127
    options = {"size": 16, "batch_size": rng.choice([8, 16, 64]), "backend": "torch", "threads": 1}
    data = itk.ImageData.from_arrays(images, labels, flip=True, group_pattern=False, **options)
    torch.manual_seed(seed)
    kind, model = model_of(rng, classes)
    optimizer = rng.choice(["ranger", "ranger", "adamw", "sgd", "muon"])
    shape = rng.choice([itk.flat_then_cosine, itk.flat_then_cosine, itk.one_cycle])
    learn = itk.Learner(model, data, optimizer=optimizer, seed=seed, progress=False)
    return f"{len(labels)} images, {kind}, {optimizer}, {shape.__name__}", learn, shape


def outcome(learn, shape):
    if (lr := learn.lr_find().suggestion) is None:
        return "no suggestion"
    try:
        history = learn.fit(max(5, 15 // learn.steps_per_epoch), shape(lr))
    except itk.DivergenceError:
        return "diverged"
    first, last = history.steps["loss"].iloc[0], history.frame["train_loss"].iloc[-1]
    return "blew up" if last > 2 * max(first, math.log(len(learn.classes))) else "trained"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs=2, default=[0, 200], metavar=("FIRST", "END"))
args = parser.parse_args()

print(hardware())
warnings.simplefilter("ignore")
SAMPLE, counts = itk.sample_data(), Counter()
for seed in range(*args.seeds):
    about, learn, shape = task(seed)
    counts[result := outcome(learn, shape)] += 1
    if result != "trained":
        print(f"{seed}: {about}: {result}. {learn.sweep}", flush=True)
print(dict(counts))

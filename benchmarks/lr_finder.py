"""How steady and how good is the suggested learning rate, beside the peers' rules?

For each task: five seeded sweeps, then training on a half-decade grid and at our suggestions.
fastai's and torch-lr-finder's own code reads sweeps over the same batches, smoothed as each would
smooth them, and with Ranger's own warm-up left on, as they would leave it.
A peer is scored at the grid point nearest to its suggestion.
"""

import argparse
import contextlib
import copy
import io
import json
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from common import hardware
from fastai.callback.schedule import minimum, steep, valley
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_lr_finder import LRFinder

import imgtoolkit as itk
from imgtoolkit.train.sweep import Sweep

SEEDS, STEPS = range(5), 100


def in_memory(data, batch_size, body=None):
    """One epoch's tensors, or a frozen body's features of them, to train on many times."""
    with torch.no_grad():
        train, valid = (
            [(body(x) if body else x, y) for x, y in part] for part in (data.train, data.valid)
        )
    samples = TensorDataset(*map(torch.cat, zip(*train, strict=True)))
    return DataLoader(samples, batch_size, shuffle=True, drop_last=True), valid


def small_cnn(activation, widths=(16, 32, 64)):
    layers, channels = [], 3
    for width in widths:
        layers += [
            nn.Conv2d(channels, width, 3, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            activation(),
        ]
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 16, 10))


def fashion(optimizer, activation, schedule):
    return lambda _: (
        in_memory(itk.sample_data(), 32),
        lambda: small_cnn(activation),
        optimizer,
        schedule,
    )


def without_norms(_):
    def make():
        return nn.Sequential(*(m for m in small_cnn(nn.ReLU) if not isinstance(m, nn.BatchNorm2d)))

    return in_memory(itk.sample_data(), 32), make, "sgd", itk.one_cycle


def xresnet(_):
    def make():
        return itk.XResNet(1, [1, 1], c_out=10, act_cls=itk.Mish, widths=(32, 64))

    return in_memory(itk.sample_data(size=16), 32), make, "ranger", itk.flat_then_cosine


def few_pictures(folder, count, **options):
    frame = itk.ImageData.from_folder(folder).frame.groupby(["split", "label"]).head(count)
    return itk.ImageData.from_dataframe(frame, cache=False, **options)


def fine_tuning(folder):
    """A pretrained ResNet-18 with a new head; the last convolution and the head are trained."""
    name = "resnet18.a1_in1k"
    model = itk.pretrained_model(name, 10).eval()
    body = nn.Sequential(*list(model.children())[:7], model.layer4[0])
    data = in_memory(
        few_pictures(folder, 80, **itk.pretrained_options(name) | {"size": 64}), 32, body
    )

    def make():
        block = copy.deepcopy(model.layer4[1])
        block.conv2.requires_grad_(True)
        return nn.Sequential(block, model.global_pool, nn.Linear(512, 10))

    return data, make, "adamw", itk.one_cycle


def photos(folder):
    data = in_memory(few_pictures(folder, 300, size=32), 32)
    return data, lambda: small_cnn(nn.GELU, (16, 24, 32)), "adamw", itk.one_cycle


def photos_xresnet(folder):
    def make():
        return itk.XResNet(1, [1, 1], c_out=10, widths=(24, 48), stem_stride=4)

    return in_memory(few_pictures(folder, 400, size=48), 64), make, "ranger", itk.flat_then_cosine


def held_out(folder):
    """Not for tuning the rule on."""

    def make():
        return itk.XResNet(
            1, [1, 1, 1], c_out=10, act_cls=nn.SiLU, widths=(16, 32, 64), stem_stride=2
        )

    return in_memory(few_pictures(folder, 350, size=32), 48), make, "sgd", itk.one_cycle


TASKS = {
    "ranger": fashion("ranger", itk.Mish, itk.flat_then_cosine),
    "sgd": fashion("sgd", nn.ReLU, itk.one_cycle),
    "xresnet": xresnet,
    "fine-tuning": fine_tuning,
    "photos": photos,
    "photos-xresnet": photos_xresnet,
    "held-out": held_out,
    "held-out-no-norms": without_norms,
}


def peers_suggest(frame):
    """Each peer's rule, on the loss as that peer smooths and trims it."""
    frame = frame[np.isfinite(frame["loss"])]
    kept = slice(STEPS // 10, -5)
    lrs, losses = (
        torch.tensor(s.tolist()[kept]) for s in (frame["lr"], frame["loss"].ewm(alpha=0.02).mean())
    )
    found = {
        f"fastai {rule.__name__}": rule(lrs, losses, STEPS)[0] for rule in (valley, steep, minimum)
    }
    finder = LRFinder.__new__(LRFinder)
    finder.history = {
        "lr": frame["lr"].tolist(),
        "loss": frame["loss"].ewm(alpha=0.05, adjust=False).mean().tolist(),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return found | {"torch-lr-finder": finder.plot(ax=Figure().subplots())[1]}


def study(task, folder, epochs, repeats, saved):
    data, make, optimizer, schedule = TASKS[task](folder)

    def learner(seed):
        torch.manual_seed(seed)
        return itk.Learner(make(), data, optimizer=optimizer, seed=seed, progress=False)

    def sweep(seed, for_peers=False):
        plain = for_peers and optimizer == "ranger"
        if (key := f"sweep {seed} {plain}") not in saved:
            warm_up_left_on = mock.patch.object(itk.Ranger, "_warmed_up", contextlib.nullcontext)
            with warm_up_left_on if plain else contextlib.nullcontext():
                found = learner(seed).lr_find(steps=STEPS)
            saved[key] = [found.frame.to_dict("list"), found.limits, found.diverged]
        frame, limits, diverged = saved[key]
        return Sweep(pd.DataFrame(frame), limits, diverged)

    def accuracy(lr, seed):
        if (key := f"fit {lr:.3g} {seed}") not in saved:
            try:
                saved[key] = (
                    100 * learner(seed).fit(epochs, schedule(lr)).frame["accuracy"].iloc[-1]
                )
            except itk.DivergenceError:
                saved[key] = 0.0
        return saved[key]

    rules = pd.DataFrame(
        {"imgtoolkit": sweep(seed).suggestion} | peers_suggest(sweep(seed, True).frame)
        for seed in SEEDS
    )

    def on_grid(index):
        return statistics.mean(accuracy(10 ** (index / 2), seed) for seed in SEEDS[:repeats])

    # Climb the grid from our suggestion, until the two points on each side of the best are worse.
    best = round(2 * np.log10(rules["imgtoolkit"].median()))
    while (better := max(range(best - 2, best + 3), key=on_grid)) != best:
        best = better
    print(f"\n{task}: best grid rate {10 ** (best / 2):.2g}, accuracy {on_grid(best):.1f}%")
    for name, lrs in rules.items():
        if name == "imgtoolkit":
            reached = statistics.mean(map(accuracy, lrs[:repeats], SEEDS))
        else:
            reached = statistics.mean(on_grid(round(2 * np.log10(lr))) for lr in lrs)
        print(
            f"  {name:16} median {lrs.median():8.2g}  spread {lrs.max() / lrs.min():6.1f}×  "
            f"{reached - on_grid(best):+5.1f} points",
            flush=True,
        )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="Imagenette")
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--repeats", type=int, default=5, help="seeds trained per rate, up to 5")
parser.add_argument("--keep", type=Path, help="a JSON file in which sweeps and results are kept")
args = parser.parse_args()

print(hardware())
results = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
for task in args.tasks:
    study(task, args.folder, args.epochs, args.repeats, results.setdefault(task, {}))
    if args.keep:
        args.keep.write_text(json.dumps(results))

"""How steady and how good is the suggested learning rate, beside the peers' rules?

For each task: five seeded searches, then training on a half-decade grid and at our suggestions.
fastai's and torch-lr-finder's own code reads sweeps over the same batches, smoothed as each would
smooth them, and with Ranger's own warm-up left on, as they would leave it.
A peer is scored at the grid point nearest to its suggestion.
"""

import argparse
import contextlib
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
from lr_tasks import HELD_OUT, TUNED_ON
from matplotlib.figure import Figure
from torch_lr_finder import LRFinder

import imgtoolkit as itk

SEEDS, STEPS, TASKS = range(5), 100, TUNED_ON | HELD_OUT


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


def all_suggest(task, seed):
    """Each rule's rate, and our search's steps over those of its sweep."""
    steps = []
    ours = task.learner(seed).lr_find(steps=STEPS, on_update=steps.append)
    frame = ours.frame
    if args.peers and task.optimizer == "ranger":
        with mock.patch.object(itk.Ranger, "warmed_up", contextlib.nullcontext):
            frame = task.learner(seed).lr_find(steps=STEPS, trials=False).frame
    cost = len(steps) / len(ours.frame)
    return {"imgtoolkit": ours.suggestion} | peers_suggest(frame) | {"cost": cost}


def study(name, task, fits):
    def accuracy(lr, seed):
        if (key := f"{lr:.3g} {seed}") not in fits:
            fits[key] = task.accuracy(lr, seed)
        return fits[key]

    def on_grid(index):
        return statistics.mean(accuracy(10 ** (index / 2), seed) for seed in SEEDS)

    rules = pd.DataFrame([all_suggest(task, seed) for seed in SEEDS], dtype=float)
    cost = rules.pop("cost").max()
    # Climb the grid from our suggestion, until the point on each side of the best is worse.
    best = round(2 * np.log10(rules["imgtoolkit"].median()))
    while (better := max(range(best - 1, best + 2), key=on_grid)) != best:
        best = better
    lines = [f"\n{name}: best grid rate {10 ** (best / 2):.2g}, accuracy {on_grid(best):.1f}%"]
    for rule, given in rules.items():
        lrs = given.dropna()
        if rule == "imgtoolkit":
            reached = statistics.mean(map(accuracy, lrs, lrs.index))
        elif not args.peers:
            continue
        else:
            reached = statistics.mean(on_grid(round(2 * np.log10(lr))) for lr in lrs)
        lines.append(
            f"  {rule:16} median {lrs.median():8.2g}  spread {lrs.max() / lrs.min():6.1f}×  "
            f"{reached - on_grid(best):+5.1f} points  ({len(lrs)} of {len(given)} answered)"
        )
    print(*lines, f"  at most {cost:.2f} times the sweep's steps", sep="\n", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="Imagenette")
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--keep", type=Path, help="a JSON file in which the fits' results are kept")
parser.add_argument("--peers", action="store_true", help="score fastai's rules and another too")
args = parser.parse_args()

torch.set_num_threads(1)
print(hardware())
results = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
for name in args.tasks:
    study(name, TASKS[name](args.folder), results.setdefault(name, {}))
    if args.keep:
        args.keep.write_text(json.dumps(results))

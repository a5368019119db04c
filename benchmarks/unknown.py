"""What fine-tuned models call "unknown", and what 8 bits cost them, on the suite's tasks.

It reads the runs that `fine_tuning.py suite TASKS --keep RUNS` left.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from common import hardware
from fine_tuning import link
from PIL import Image, ImageEnhance, ImageFilter
from sklearn.metrics import roc_auc_score

import imgtoolkit as itk
from imgtoolkit.analysis.probe import deal_folds, fit_probe
from imgtoolkit.engine.familiarity import fit_familiarity
from imgtoolkit.train.assessment import features_of, has_near_twin, validation_of

HARMS = {  # a change, and the quality at which its result is saved
    "blurred": (lambda image: image.filter(ImageFilter.GaussianBlur(min(image.size) / 200)), 95),
    "darker": (lambda image: ImageEnhance.Brightness(image).enhance(0.7), 95),
    "recompressed": (lambda image: image, 40),
}


def some(folder: Path, count: int) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return random.Random(0).sample(files, min(count, len(files)))


def blank_frames(scratch: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    frames = [np.full((224, 224, 3), level) for level in (0, 128, 255)]
    frames += [rng.integers(0, 256, (224, 224, channels)) for channels in (3, 1)]
    for i, frame in enumerate(frames):
        pixels = np.broadcast_to(frame, (224, 224, 3)).astype(np.uint8)
        Image.fromarray(pixels).save(scratch / f"frame-{i}.png")
    return sorted(scratch.glob("frame-*"))


def foreign(learn: itk.Learner, task: Path, scratch: Path) -> dict[str, float]:
    """The share of each kind of image that is called unknown."""
    others = [other / "test" for other in sorted(args.tasks.glob("*/")) if other != task]
    sets = {"own": task / "test", "photos": some(args.photos, 1000)}
    sets["other tasks"] = [file for other in others for file in some(other, args.images)]
    sets["blank"] = blank_frames(scratch)
    for name, (change, quality) in HARMS.items():
        for i, file in enumerate(some(task / "test", args.images)):
            change(Image.open(file).convert("RGB")).save(
                scratch / f"{name}{i}.jpg", quality=quality
            )
        sets[name] = sorted(scratch.glob(f"{name}*"))
    return {name: learn.predict(x).is_unknown.double().mean().item() for name, x in sets.items()}


def new_classes(learn: itk.Learner, task: Path, scratch: Path) -> dict[str, float]:
    """The AUROC for each quarter of the classes in turn, held out of a head on frozen features."""
    learn = learn.branch()
    if len(learn.run.fits) > 1:
        learn.undo()
    loaders = learn.data.train, learn.data.valid
    x = torch.cat([features_of(learn, loader) for loader in loaders])
    y = torch.cat([loader.targets(loader.indices) for loader in loaders])
    order, folds = (
        torch.randperm(int(y.max()) + 1, generator=torch.manual_seed(0)),
        deal_folds(y, 0),
    )
    rows, blanks = [], features_of(learn, learn.data.loader_for(blank_frames(scratch)))
    main = learn.model.main_features
    for quarter in range(4):
        is_new = torch.isin(y, order[quarter::4])
        train, valid, test = (part & ~is_new for part in (folds > 1, folds == 1, folds == 0))
        kinds, labels = y[train].unique(return_inverse=True)
        probe = fit_probe(x[train], labels, len(kinds))
        confidence = F.linear(x, probe.weight, probe.bias).softmax(dim=1).amax(dim=1)
        scores = {
            "ours": confidence * fit_familiarity(x[train], labels, x[valid], blanks, main)(x),
            "confidence": confidence,
            "nearest neighbour": (F.normalize(x) @ F.normalize(x[train]).T).amax(dim=1),
        }
        judged = test | is_new
        rows.append({name: roc_auc_score(test[judged], s[judged]) for name, s in scores.items()})
    return pd.DataFrame(rows).mean().to_dict()


def twins(learn: itk.Learner, task: Path, scratch: Path) -> dict[str, float]:
    """The share of validation that has a near twin, and the accuracy with and without those."""
    found = validation_of(learn)
    has_twin = has_near_twin(*(features_of(learn, x) for x in (learn.valid, learn.train)))
    scores = {"validation": found.accuracy, "without twins": found.where(~has_twin).accuracy}
    return {"twins": has_twin.double().mean().item()} | scores


def int8(learn: itk.Learner, task: Path, scratch: Path) -> dict[str, float]:
    """The file's size, and how it does on the test images. The export prints its speed."""
    file = learn.export(scratch / "model.onnx", int8=True, force=True)
    found = itk.load_classifier(file).evaluate(task / "test")
    unknown = found.is_unknown.double().mean().item()
    return {"MB": file.stat().st_size / 1e6, "accuracy": found.accuracy, "unknown": unknown}


def everyday(source: Path) -> pd.DataFrame:
    """The share that is called unknown, after `fine_tune` on three of Imagenette's classes."""
    rows = []
    for seed in range(4):
        with tempfile.TemporaryDirectory() as folder:
            rng, root = random.Random(seed), Path(folder)
            classes = rng.sample(sorted(path.name for path in (source / "train").iterdir()), 3)
            files = [file for name in classes for file in some(source / "train" / name, 50)]
            learn = itk.fine_tune(link(files, 0, rng, root), progress=False)
            own = [file for name in classes for file in some(source / "val" / name, 100)]
            sets = {"own": own, "photos": some(args.photos, 1000)}
            rows.append(
                {k: learn.predict(x).is_unknown.double().mean().item() for k, x in sets.items()}
            )
    return pd.DataFrame(rows).agg(["mean", "min", "max"])


PARTS = {part.__name__: part for part in (foreign, new_classes, twins, int8)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", type=Path)
parser.add_argument("runs", type=Path)
parser.add_argument("photos", type=Path, help="a folder of unrelated photos")
parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
parser.add_argument("--everyday", type=Path, help="Imagenette, for models of everyday photos")
parser.add_argument("--only", nargs="+", default=[], help="some of the tasks")
parser.add_argument("--images", type=int, default=50, help="of each other task, and of each harm")
parser.add_argument("--seed", type=int, default=0, help="whose runs are read")
args = parser.parse_args()

print(hardware())
os.environ["IMGTOOLKIT_CACHE"] = str(args.runs / "cache")
if args.everyday:
    print(everyday(args.everyday).round(4), flush=True)
results = {}
for task in [args.tasks / name for name in args.only] or sorted(args.tasks.glob("*/")):
    learn = itk.Run.open(args.runs / f"{task.name}-{args.seed}").learner()
    learn.progress = False
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            results[name, task.name] = found = PARTS[name](learn, task, Path(folder))
        print(task.name, name, {key: round(x, 4) for key, x in found.items()}, flush=True)
for name in args.parts:
    table = pd.DataFrame({task: row for (part, task), row in results.items() if part == name}).T
    print(name, table.mean().round(4).to_dict())

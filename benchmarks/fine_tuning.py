"""`fine_tune` beside fastai's `vision_learner(resnet18).fine_tune(4)` on small folders.

`suite` takes a folder of tasks, each with train/ and test/ class folders. For the other two, each
seed draws its own folder: 600 imbalanced Imagenette images of which 8% have a wrong label, or 50
Fashion-MNIST images a class; and clean test images from the official validation or test set.

Each run is a new process, timed from its start until it has trained, and it sees only the training
images until then. The weights are downloaded beforehand. Only a first seed's times count, since the
cache then has the features.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

COUNTS = {"imagenette": [150, 110, 85, 70, 55, 45, 35, 22, 16, 12], "fashion": [50] * 10}
WRONG_SHARE = {"imagenette": 0.08, "fashion": 0.0}


def link(files: list[Path], wrong_share: float, rng: random.Random, root: Path) -> Path:
    """Class folders of these files, with a share of them in another class's."""
    labels = [file.parent.name for file in files]
    classes = list(dict.fromkeys(labels))
    for i in rng.sample(range(len(files)), round(wrong_share * len(files))):
        labels[i] = rng.choice([name for name in classes if name != labels[i]])
    for file, label in zip(files, labels, strict=True):
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / file.name).symlink_to(file.absolute())
    return root


def draw(source: Path, counts: list[int], wrong_share: float, seed: int, root: Path) -> Path:
    rng, classes = random.Random(seed), sorted(folder.name for folder in source.iterdir())
    rng.shuffle(classes)
    pairs = zip(classes, counts, strict=True)
    files = [f for name, n in pairs for f in rng.sample(sorted((source / name).iterdir()), n)]
    return link(files, wrong_share, rng, root)


def ours(folder: str, test: str, seed: int, keep: str) -> dict[str, float]:
    import imgtoolkit as itk

    learn = itk.fine_tune(folder, seed=seed, progress=False, run_dir=keep or None)
    seconds, found = sum(os.times()[:4]), learn.predict(test)
    return {
        "accuracy": float((found.logits.argmax(dim=1) == found.targets).double().mean()),
        "recall": found.per_class["recall"].mean(),
        "validation": learn.run.scores["accuracy"],
        "calibration": found.calibration_error,
        "adapted": len(learn.run.fits) - 1,
        "CPU seconds": seconds,
    }


def fastai(folder: str, test: str, seed: int, keep: str) -> dict[str, float]:
    import fastai.vision.all as fa
    import torch
    from sklearn.metrics import accuracy_score, balanced_accuracy_score

    from imgtoolkit.core.devices import native_precision

    fa.set_seed(seed)
    loaders = fa.ImageDataLoaders.from_folder(
        folder, valid_pct=0.2, seed=seed, item_tfms=fa.Resize(224)
    )
    learn = fa.vision_learner(loaders, "resnet18.a1_in1k", metrics=fa.accuracy)
    if native_precision(torch.device("cpu")) == "bf16":  # fastai's own to_bf16 is for GPUs only
        plain = torch.autocast("cpu", torch.bfloat16)(learn.model.forward)
        learn.model.forward = lambda x: plain(x).float()
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(4)
        seconds = sum(os.times()[:4])
        scores, labels = learn.get_preds(
            dl=loaders.test_dl(fa.get_image_files(test), with_labels=True)
        )
    pair = labels.numpy(), scores.argmax(dim=1).numpy()
    found = {"accuracy": accuracy_score(*pair), "recall": balanced_accuracy_score(*pair)}
    return found | {"CPU seconds": seconds}


def tasks(args: argparse.Namespace, seed: int, scratch: Path) -> Iterator[tuple[str, Path, Path]]:
    """Each task's name, its training folder and its test folder."""
    if args.task == "suite":
        for task in [args.folder / name for name in args.only] or sorted(args.folder.glob("*/")):
            folder, place = task / "train", scratch / f"{task.name}-{seed}"
            if args.wrong:
                folder = link(sorted(folder.glob("*/*")), args.wrong, random.Random(seed), place)
            yield task.name, folder, task / "test"
    else:
        counts, share, root = COUNTS[args.task], WRONG_SHARE[args.task], scratch / str(seed)
        folder = draw(args.folder / "train", counts, share, seed, root / "photos")
        test = draw(args.folder / "val", [args.test_images // 10] * 10, 0, seed, root / "test")
        yield args.task, folder, test


def main(args: argparse.Namespace, scratch: Path) -> None:
    import pandas as pd
    from common import hardware

    print(hardware())
    rows, env = [], os.environ | {"IMGTOOLKIT_CACHE": str((args.keep or scratch) / "cache")}
    for seed in args.seeds:
        for name, folder, test in tasks(args, seed, scratch):
            for run in args.runs:
                keep = str(args.keep / f"{name}-{seed}") if args.keep else ""
                child = [args.task, str(folder), "--child", run, str(test), str(seed), keep]
                out = subprocess.check_output([sys.executable, __file__, *child], env=env)
                result = json.loads(out.splitlines()[-1])
                print(name, seed, run, {key: round(x, 4) for key, x in result.items()}, flush=True)
                if args.task == "suite" and seed != args.seeds[0]:
                    del result["CPU seconds"]
                rows.append({"run": run, "task": name} | result)
    means = pd.DataFrame(rows).groupby(["run", "task"]).mean()
    print(means.round(4).to_string(), means.groupby("run").mean().round(4).to_string(), sep="\n")


RUNS = {"ours": ours, "fastai": fastai}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["suite", *COUNTS])
    parser.add_argument("folder", type=Path, help="the tasks; or else train/ and val/")
    parser.add_argument("--only", nargs="+", default=[], help="some of the suite's tasks")
    parser.add_argument("--wrong", type=float, help="the share of the suite's labels to swap")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--test-images", type=int, default=1000, help="drawn anew for each seed")
    parser.add_argument("--keep", type=Path, help="a folder for our runs and their cache")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        which, test_folder, run_seed, run_dir = arguments.child
        print(json.dumps(RUNS[which](str(arguments.folder), test_folder, int(run_seed), run_dir)))
    else:
        with tempfile.TemporaryDirectory() as name:
            main(arguments, Path(name))

"""`fine_tune` beside fastai's `vision_learner(resnet18).fine_tune(4)` on two small folders.

Each seed draws its own folder, which has no split: 600 imbalanced Imagenette images of which 8%
have a wrong label, or 50 Fashion-MNIST images a class. Each run is a new process with an empty
cache, timed from its start until it has trained; the weights are downloaded beforehand. Accuracy is
then taken on clean images of the official validation or test set.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COUNTS = {"imagenette": [150, 110, 85, 70, 55, 45, 35, 22, 16, 12], "fashion": [50] * 10}
WRONG_SHARE = {"imagenette": 0.08, "fashion": 0.0}


def link(files: list[Path], labels: list[str], root: Path) -> Path:
    for file, label in zip(files, labels, strict=True):
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / file.name).symlink_to(file.absolute())
    return root


def draw(source: Path, counts: list[int], wrong_share: float, seed: int, root: Path) -> Path:
    rng, classes = random.Random(seed), sorted(folder.name for folder in source.iterdir())
    rng.shuffle(classes)
    pairs = zip(classes, counts, strict=True)
    files = [f for name, n in pairs for f in rng.sample(sorted((source / name).iterdir()), n)]
    labels = [file.parent.name for file in files]
    for i in rng.sample(range(len(files)), round(wrong_share * len(files))):
        labels[i] = rng.choice([name for name in classes if name != labels[i]])
    return link(files, labels, root)


def clocks() -> dict[str, float]:
    return {"ended": time.time(), "CPU seconds": sum(os.times()[:4])}


def ours(folder: str, test: str, seed: int) -> dict[str, float]:
    import imgtoolkit as itk

    learn = itk.fine_tune(folder, seed=seed, progress=False)
    ended, found = clocks(), learn.predict(test)
    accuracy = (found.frame["label"] == found.frame["predicted"]).mean()
    return ended | {"accuracy": accuracy, "calibration": found.calibration_error}


def fastai(folder: str, test: str, seed: int) -> dict[str, float]:
    import fastai.vision.all as fa
    import torch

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
        ended, tested = clocks(), loaders.test_dl(fa.get_image_files(test), with_labels=True)
        return ended | {"accuracy": learn.validate(dl=tested)[1]}


def main(args: argparse.Namespace) -> None:
    from common import hardware

    print(hardware())
    by_run: dict[str, list[dict[str, float]]] = {}
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            counts, share = COUNTS[args.task], WRONG_SHARE[args.task]
            folder = draw(args.folder / "train", counts, share, seed, scratch / "photos")
            test = draw(args.folder / "val", [args.test_images // 10] * 10, 0, seed, scratch / "t")
            for run in args.runs:
                command = [sys.executable, __file__, args.task, str(folder), "--child", run]
                began, env = time.time(), os.environ | {"IMGTOOLKIT_CACHE": str(scratch / run)}
                out = subprocess.check_output([*command, str(test), str(seed)], env=env, text=True)
                result = json.loads(out.splitlines()[-1])
                result["seconds"] = result.pop("ended") - began
                by_run.setdefault(run, []).append(result)
                print(seed, run, {key: round(x, 4) for key, x in result.items()}, flush=True)
    for run, results in by_run.items():
        means = {key: statistics.mean(result[key] for result in results) for key in results[0]}
        print(f"{run:7} {means['accuracy']:.1%} in {means['seconds']:.1f} s", end=" ")
        print(f"({means['CPU seconds']:.1f} s of CPU time)")


RUNS = {"ours": ours, "fastai": fastai}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=COUNTS)
    parser.add_argument("folder", type=Path, help="holds train/ and val/, as class folders")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test-images", type=int, default=1000, help="drawn anew for each seed")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        which, test_folder, run_seed = arguments.child
        print(json.dumps(RUNS[which](str(arguments.folder), test_folder, int(run_seed))))
    else:
        main(arguments)

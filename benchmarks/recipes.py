"""Accuracy and time from random weights: the fast recipe, and fastai's Imagenette reference.

The reference is XResNet-18 with Mish and self-attention, 128 px, batch 64, Ranger, 5 epochs.
Each run is a new process with an empty cache, timed from its start to its exit. `fastai-1-epoch`
is for a hurry: its epoch is counted five times and its start-up once, and it gives no accuracy.
`head` is `fine_tune` up to its head's result. With `--release`, each of our runs takes turns with
the same from that commit's code.
"""

import argparse
import compileall
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LONG_EPOCHS = 36


def fastai_reference(folder: str, seed: int, device: str, epochs: int = 5) -> tuple[float, float]:
    """The accuracy, and the seconds that the epochs left out would take."""
    from common import fastai_learner, fastai_loaders
    from fastai.torch_core import set_seed

    set_seed(seed)
    learn = fastai_learner(fastai_loaders(folder, device))
    start = time.perf_counter()
    with learn.no_bar():
        learn.fit_flat_cos(epochs, 6e-3, pct_start=0.72, wd=0.01)
    accuracy = float(learn.recorder.values[-1][-1]) if epochs == 5 else math.nan
    return accuracy, (time.perf_counter() - start) * (5 / epochs - 1)


def our_reference(folder: str, seed: int, device: str) -> tuple[float, float]:
    import torch

    import imgtoolkit as itk

    torch.manual_seed(seed)
    data = itk.ImageData.from_folder(folder, size=128, batch_size=64, device=device)
    model = itk.xresnet18(c_out=len(data.classes), sa=True, act_cls=itk.Mish)
    history = itk.Learner(model, data, seed=seed).fit_flat_cos(5, 6e-3, pct_start=0.72)
    return float(history.frame["accuracy"].iloc[-1]), 0


def fast(
    folder: str, seed: int, device: str, cache: bool | str = "auto", **options: object
) -> tuple[float, float]:
    import imgtoolkit as itk

    data_options = {"device": device, "cache": cache}
    recipe = itk.fast_recipe(folder, seed=seed, data_options=data_options, **options)
    return float(recipe.fit().frame["accuracy"].iloc[-1]), 0


def head(folder: str, seed: int, device: str) -> tuple[float, float]:
    import imgtoolkit as itk

    learn = itk.fine_tune(folder, seed=seed, unfreeze=False, device=device, progress=False)
    return learn.run.scores["accuracy"], 0


RUNS = {
    "fastai": fastai_reference,
    "fastai-1-epoch": lambda *arguments: fastai_reference(*arguments, epochs=1),
    "reference": our_reference,
    "fast": fast,
    "fast-fp32": lambda *arguments: fast(*arguments, precision="fp32"),
    "head": head,
    "fast-long": lambda *arguments: fast(*arguments, epochs=LONG_EPOCHS),
    "fast-uncached": lambda *arguments: fast(*arguments, cache=False),
}


def unpack_release(commit: str, folder: Path) -> str:
    archive, root = folder.with_suffix(".zip"), Path(__file__).parents[1]
    subprocess.run(["git", "archive", "-o", archive, commit, "imgtoolkit"], cwd=root, check=True)
    shutil.unpack_archive(archive, folder)
    compileall.compile_dir(folder, quiet=1)  # as an installation has done
    return str(folder)


def timed(name: str, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "accuracy")
        command = [sys.executable, __file__, args.folder, "--device", args.device]
        run, _, commit = name.partition(" at ")
        command += ["--child", run, str(seed), str(result)]
        env = os.environ | {"IMGTOOLKIT_CACHE": scratch}
        if commit:
            env["PYTHONPATH"] = unpack_release(commit, Path(scratch, "release"))
        start = time.perf_counter()
        subprocess.run(command, env=env, check=True)
        accuracy, left_out = json.loads(result.read_text())
        return accuracy, time.perf_counter() - start + left_out


def main(args: argparse.Namespace) -> None:
    from common import hardware

    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    released = [f"{name} at {args.release}" for name in args.runs if args.release]
    for seed in range(args.seeds):
        for name in args.runs + [name for name in released if "fastai" not in name]:
            if len(results := kept.setdefault(name, [])) == seed:
                results.append(timed(name, seed, args))
                if args.keep:
                    args.keep.write_text(json.dumps(kept))
    print(hardware(args.device))
    peer = kept.get("fastai") or kept.get("fastai-1-epoch")
    for name, results in kept.items():
        accuracies, seconds = zip(*results, strict=True)
        line = f"{name:14} {statistics.mean(accuracies):.1%} in {statistics.mean(seconds):.0f} s"
        line += f"  (runs: {', '.join(f'{a:.1%} in {s:.0f} s' for a, s in results)})"
        if peer and not name.startswith("fastai"):
            line += f"  {peer[0][1] / statistics.mean(seconds):.1f}× faster"
        if before := kept.get(f"{name} at {args.release}"):
            share = statistics.mean(seconds) / statistics.mean(taken for _, taken in before)
            line += f"  {share:.0%} of the release's time"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds train/ and val/")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["fastai", "reference", "fast"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--release", help="a commit to compare with")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="a JSON file of finished runs, to go on from")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        run, run_seed, file = arguments.child
        outcome = RUNS[run](arguments.folder, int(run_seed), arguments.device)
        Path(file).write_text(json.dumps(outcome))
    else:
        main(arguments)

"""What the benchmarks share: the hardware line, timing in turns, and fastai's reference."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def hardware(device: str = "cpu") -> str:
    """One line that says where the figures were taken."""
    from imgtoolkit.core.devices import native_precision

    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = found[1] if found else platform.processor()
    if device != "cpu":
        name += f", {torch.cuda.get_device_name(device)}"
    precision = native_precision(torch.device(device))
    return f"{name}, {os.cpu_count()} cores, native {precision}, torch {torch.__version__}"


def in_turns(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds of each job, taken in turn so that a drifting machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def speed_up(peer: list[float], ours: list[float]) -> str:
    """The median and the range of the round-by-round ratios."""
    ratios = [theirs / mine for theirs, mine in zip(peer, ours, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def fastai_loaders(folder: str, device: str):
    """The reference's data, as fastai's own Imagenette script makes it."""
    import fastai.vision.all as fa

    block = fa.DataBlock(
        blocks=(fa.ImageBlock, fa.CategoryBlock),
        get_items=fa.get_image_files,
        get_y=fa.parent_label,
        splitter=fa.GrandparentSplitter(valid_name="val"),
        item_tfms=[fa.RandomResizedCrop(128, min_scale=0.35), fa.FlipItem(0.5)],
        batch_tfms=fa.Normalize.from_stats(*fa.imagenet_stats, cuda=device != "cpu"),
    )
    return block.dataloaders(folder, bs=64, device=torch.device(device))


def fastai_learner(loaders, act_cls=torch.nn.Mish):
    """The reference's model, loss and optimiser."""
    import fastai.vision.all as fa

    model = fa.xresnet18(n_out=10, sa=True, act_cls=act_cls, stem_szs=(32, 64, 64))
    loss = fa.LabelSmoothingCrossEntropy()
    return fa.Learner(loaders, model, opt_func=fa.ranger, loss_func=loss, metrics=fa.accuracy)

"""What the benchmarks share: the hardware line, and timing in turns."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from imgtoolkit.train.step import native_precision


def hardware(device: str = "cpu") -> str:
    """One line that says where the figures were taken."""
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

"""The cost of a `Network`'s forward pass beside the handwritten model that it was captured from.

python benchmarks/network_overhead.py [--pairs N]

The variants share their weights and take turns, and the figure is the median ratio of neighbours
in time, so that a busy machine slows both alike.
"""

import argparse
import statistics
import time

import torch
from torchvision.models import resnet18

from imgtoolkit.graph.network import to_network
from imgtoolkit.models.xresnet import xresnet18

CASES = [
    ("ResNet-18", resnet18, (1, 3, 32, 32)),
    ("ResNet-18", resnet18, (1, 3, 224, 224)),
    ("XResNet-18", xresnet18, (8, 3, 28, 28)),
]


def seconds(model, batch):
    start = time.perf_counter()
    model(batch)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60)
    pairs = parser.parse_args().pairs
    torch.set_num_threads(1)
    print("| Model | Batch | Handwritten, ms | Nested | Exploded |\n|---|---|---|---|---|")
    for name, build, shape in CASES:
        model, batch = build().eval(), torch.randn(shape)
        variants = [model, to_network(model), to_network(model).explode()]
        times = [[], [], []]
        for turn in range(pairs + 3):
            for offset in range(3):
                at = (turn + offset) % 3
                times[at].append(seconds(variants[at], batch))
        plain, *others = (found[3:] for found in times)
        ratios = [statistics.median(a / b for a, b in zip(o, plain, strict=True)) for o in others]
        print(
            f"| {name} | {'×'.join(map(str, shape))} | {statistics.median(plain) * 1000:.1f} "
            f"| {ratios[0] - 1:+.1%} | {ratios[1] - 1:+.1%} |"
        )


if __name__ == "__main__":
    main()

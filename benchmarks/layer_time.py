"""Whether the layers' times add up to a plain step; and how soon an endless model is refused.

python benchmarks/layer_time.py [--rounds N] [--device cuda] [--cpu-time] [NAME ...]

On a busy machine, --cpu-time runs on one thread and reads every clock as that thread's CPU time.
"""

import argparse
import copy
import statistics
import time

import timm
import torch
import torchvision
from common import hardware, in_turns
from torch import nn

from imgtoolkit.core.devices import DTYPES, native_precision, reuse_freed_memory
from imgtoolkit.diagram.diagram import draw
from imgtoolkit.diagram.values import LayerValues
from imgtoolkit.models.mish import Mish
from imgtoolkit.models.xresnet import xresnet18


def small_cnn():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


# How to build each, and the side of its images.
MODELS = {
    "small CNN": (small_cnn, 32),
    "XResNet-18, Mish": (lambda: xresnet18(c_out=10, sa=True, act_cls=Mish), 96),
    "ResNet-18": (torchvision.models.resnet18, 96),
    "EfficientNet-B0": (lambda: timm.create_model("efficientnet_b0"), 64),
    "ShuffleNet V2": (torchvision.models.shufflenet_v2_x1_0, 96),
    "ViT-Ti/16": (lambda: timm.create_model("vit_tiny_patch16_224", img_size=96), 96),
}


def plain_step(model, images):
    """The median milliseconds of forward, loss and backward, written as anyone would."""
    device, layout = images.device, torch.channels_last
    model, images = copy.deepcopy(model).to(memory_format=layout), images.to(memory_format=layout)
    labels, precision = images.new_zeros(len(images)).long(), native_precision(device)

    def step():
        model.zero_grad()
        with torch.autocast(device.type, DTYPES[precision], precision != "fp32"):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        loss.item()

    with reuse_freed_memory():
        return 1000 * statistics.median(in_turns({"step": step}, 7)["step"][2:])


class Endless(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU()

    def forward(self, x):
        while True:
            x = self.act(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        time.perf_counter = time.thread_time
    print(f"{hardware(options.device)}, {torch.get_num_threads()} threads\n")
    print("| Model | Batch | Plain step, ms | Layers ÷ step | Conv: FLOPs, time |")
    print("|---|---|---|---|---|")
    for name in options.names:
        build, side = MODELS[name]
        model = build().to(options.device)
        images, steps, ratios = torch.rand(16, 3, side, side, device=options.device), [], []
        for _ in range(options.rounds):
            steps.append(plain_step(model, images))
            frame = draw(model, images, color_by="time").frame.eval("ms = forward_ms + backward_ms")
            ratios.append(frame.ms.sum() / steps[-1])
        conv = frame[frame.family == "conv"]
        print(
            f"| {name} | 16 at {side} px | {statistics.median(steps):.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) "
            f"| {conv.flops.sum() / frame.flops.sum():.0%}, {conv.ms.sum() / frame.ms.sum():.0%} |",
            flush=True,
        )

    with torch.device("meta"):
        model = torchvision.models.resnet50()
    values = LayerValues({name: len(name) for name, _ in model.named_modules()})
    diagram = draw(model, (3, 224, 224), color_by=values)
    seconds = in_turns({"recolor": lambda: diagram.recolor(values).html()}, 21)["recolor"]
    print(f"\nRecolouring ResNet-50: {1000 * statistics.median(seconds):.1f} ms")
    start = time.perf_counter()
    try:
        draw(Endless(), (3, 224, 224))
    except ValueError:
        print(f"Refusing an endless forward pass: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()

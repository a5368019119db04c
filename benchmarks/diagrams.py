"""Time `draw`, and measure its pictures in a 900 px page in headless Chromium.

python benchmarks/diagrams.py [--screenshots FOLDER] [--dark] [NAME ...]
python benchmarks/diagrams.py --figures docs/images
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

import timm
import torch
import torchvision
from playwright.sync_api import sync_playwright
from torch import nn

from imgtoolkit.diagram.diagram import draw
from imgtoolkit.diagram.diff import diff
from imgtoolkit.graph.network import to_network
from imgtoolkit.models.mish import Mish
from imgtoolkit.models.xresnet import XResNet, xresnet18

MEASURE = """() => {
    const page = document.querySelector('.itk-diagram');
    const shown = [...page.querySelectorAll('svg')].filter(svg => svg.checkVisibility());
    const sizes = shown.flatMap(svg => [...svg.querySelectorAll('text')]).map(
        text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a);
    return [Math.max(...shown.map(svg => svg.getBoundingClientRect().width)),
            page.getBoundingClientRect().height, Math.min(...sizes)];
}"""


class DoubleConv(nn.Sequential):
    def __init__(self, c_in, c_out):
        super().__init__()
        for channels in (c_in, c_out):
            self.extend(
                [nn.Conv2d(channels, c_out, 3, padding=1), nn.BatchNorm2d(c_out), nn.ReLU()]
            )


class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256, 512)):
        super().__init__()
        self.down = nn.ModuleList(map(DoubleConv, (3, *widths), widths))
        self.pool = nn.MaxPool2d(2)
        self.middle = DoubleConv(widths[-1], 2 * widths[-1])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.up = nn.ModuleList(DoubleConv(2 * w, w) for w in widths[::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


OWN = {"unet": UNet, "xresnet18": lambda: xresnet18(c_out=10, sa=True, act_cls=Mish)}
SIZES = {"xresnet18": 128, "inception_v3": 299}
NAMES = [
    "resnet50",
    "vit_b_16",
    "densenet201",
    "swin_t",
    "unet",
    "xresnet18",
    "vgg16",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "inception_v3",
    "timm/convnext_tiny",
    "timm/vit_base_patch16_224",
]


def build(name):
    """The model, with weights that are allocated but not initialised, which is quick."""
    with torch.device("meta"):
        if name in OWN:
            model = OWN[name]()
        elif name.startswith("timm/"):
            model = timm.create_model(name.removeprefix("timm/"))
        else:
            options = {"init_weights": False} if name == "inception_v3" else {}
            model = torchvision.models.get_model(name, **options)
    return model.to_empty(device="cpu")


def save_figures(folder):
    """The manual's pictures of time, of a difference and of the paper style."""
    model, example = XResNet(1, [2, 2], c_out=10, act_cls=nn.Mish), (3, 64, 64)
    edited = to_network(model, example=example).remove("maxpool")
    edited = edited.insert_after(
        "convs", lambda shapes: torchvision.ops.SqueezeExcitation(shapes.output[0], 8), name="gate"
    )
    figures = {
        "time": draw(model, example, color_by="time"),
        "diff": diff(model, edited),
        "paper": draw(build("unet"), (3, 224, 224), style="paper"),
    }
    for name, figure in figures.items():
        figure.save(folder / f"diagram-{name}.png", dpi=96)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--screenshots", type=Path)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--figures", type=Path)
    options = parser.parse_args()
    if options.figures:
        save_figures(options.figures)
        return
    results = []
    for name in options.names:
        model, size, seconds = build(name), SIZES.get(name, 224), []
        for _ in range(options.runs):
            start = time.perf_counter()
            html = draw(model, (3, size, size)).html()
            seconds.append(time.perf_counter() - start)
        results.append((name, html, seconds))
    theme = "background:#111;color:#fff" if options.dark else ""
    print("| Model | Width × height, px | Smallest text, px | kB | First, s | Median, s |")
    print("|---|---|---|---|---|---|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 200})
        for name, html, seconds in results:
            page.set_content(f'<!doctype html><body style="margin:8px;{theme}">{html}')
            width, height, text = page.evaluate(MEASURE)
            print(
                f"| {name} | {width:.0f} × {height:.0f} | {text:.0f} "
                f"| {len(html.encode()) / 1000:.0f} | {seconds[0]:.2f} "
                f"| {statistics.median(seconds):.2f} |"
            )
            if options.screenshots:
                path = options.screenshots / f"diagram-{name.rpartition('/')[2]}.png"
                page.screenshot(path=path, full_page=True)
        browser.close()


if __name__ == "__main__":
    main()

"""Whatever runs is drawn, in the notebook and in print."""

import re
import time
import zlib
from collections import Counter
from itertools import pairwise
from xml.etree import ElementTree

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_diagram import NASTY, SVG, arrows, boxes, weightless
from timm.models._efficientnet_builder import decode_arch_def
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision import models

from imgtoolkit.diagram import record
from imgtoolkit.diagram.diagram import draw
from imgtoolkit.diagram.dot import DotGraph
from imgtoolkit.diagram.flowchart import Box, Flowchart
from imgtoolkit.diagram.layout import lay_out_u
from imgtoolkit.graph.layers import Add, Concat
from imgtoolkit.graph.network import Network, to_network
from imgtoolkit.models.mish import Mish
from imgtoolkit.models.xresnet import xresnet18, xresnet50

TORCHVISION = {
    "alexnet": {},
    "vgg11_bn": {},
    "resnext50_32x4d": {},
    "squeezenet1_1": {},
    "googlenet": {"init_weights": False},
    "mobilenet_v2": {},
    "mobilenet_v3_small": {},
    "shufflenet_v2_x0_5": {},
    "mnasnet0_5": {},
    "convnext_tiny": {},
}
TIMM = {
    "efficientnet_b0": {},
    "regnety_002": {},
    "resnetv2_50": {"layers": [1, 2, 1, 1]},
    "seresnet18": {},
    "nf_regnet_b0": {},
    "ghostnet_050": {},
    "mixer_s32_224": {},
    "vit_tiny_patch16_224": {"depth": 2},
    "poolformer_s12": {},
    "mobilevit_xxs": {},
}
MODELS = {
    **{k: lambda k=k: models.get_model(k, **TORCHVISION[k]) for k in TORCHVISION},
    **{k: lambda k=k: timm.create_model(k, **TIMM[k]) for k in TIMM},
    "densenet": lambda: models.DenseNet(4, (2, 7), 8),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [7, 7]),
    "vit": lambda: models.VisionTransformer(224, 32, 2, 2, 8, 16),
    "xresnet18": lambda: xresnet18(sa=True, act_cls=Mish),
    "xresnet50": xresnet50,
}
IMAGE = (3, 224, 224)


class Kernels(TorchDispatchMode):
    """The oracle: what reaches torch's kernels, below any module or function."""

    def __init__(self):
        super().__init__()
        self.counts, self.touched = Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.split(".")[0].strip("_")
        self.counts[name] += 1
        self.counts["depthwise"] += name == "convolution" and args[-1] == args[0].shape[1] > 1
        self.touched.update(map(id, tree_leaves(args)))
        return func(*args, **(kwargs or {}))


def visible_layers(diagram):
    """The lines of the box that shows each layer, for those that have one of their own."""
    return {
        twin: lines
        for path, (lines, _) in boxes(diagram).items()
        if path and not diagram.drawn[path].children
        for twin in diagram._twins[path]
    }


@pytest.mark.parametrize("name", MODELS)
def test_every_activation_and_weighted_layer_that_runs_is_drawn(name):
    model = weightless(MODELS[name]).eval()
    with torch.no_grad(), Kernels() as ran:
        model(torch.empty(1, *IMAGE, device="meta"))
    kinds = ["relu", "hardtanh", "silu", "gelu", "mish", "hardswish", "hardsigmoid", "sigmoid"]
    weights = {name for name, weight in model.named_parameters() if id(weight) in ran.touched}
    diagram = draw(model, IMAGE)
    shown = visible_layers(diagram)
    drawn = [x for x in shown if x.family == "activation" and "softmax" not in x.kind.lower()]
    assert len(drawn) == sum(ran.counts[kind] for kind in kinds) > 0
    assert weights <= {weight.name for layer in shown for weight in layer.weights}
    assert sum(x.family == "conv" for x in shown) == ran.counts["convolution"]
    assert sum("depthwise" in lines for lines in shown.values()) == ran.counts["depthwise"]
    assert diagram.frame.params.sum() == sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("form", [lambda m: m, to_network])
@pytest.mark.parametrize("measured", [True, False])
def test_splits_shuffles_transposes_and_hidden_activations(form, measured):
    def kinds(block, shape):
        return draw(form(block), shape if measured else None).frame.type.tolist()

    shuffled = kinds(models.shufflenetv2.InvertedResidual(8, 8, 1), (8, 4, 4))
    assert shuffled[0] == "split" and shuffled[-2:] == ["cat", "shuffle"]
    mixed = kinds(timm.models.mlp_mixer.MixerBlock(4, 6), (6, 4))
    assert mixed[1] == mixed[mixed.index("add") - 1] == "transpose"
    fused = nn.Sequential(timm.layers.BatchNormAct2d(2, act_layer=nn.SiLU), nn.Tanh())
    assert kinds(fused, (2, 3, 3)) == ["BatchNormAct2d", "SiLU", "Tanh"]


class PreActivated(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 1)
        self.norm = nn.BatchNorm2d(3)

    def forward(self, x):
        return F.gelu(super().forward(self.norm(x)) * 2)


class Gated(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def test_layers_inside_a_layer_are_drawn_in_their_order():
    diagram = draw(nn.Sequential(PreActivated(), Gated()), (3, 2, 2))
    order = ["input", "0.norm", "0", "0.gelu", "1"]
    assert arrows(diagram) == set(pairwise(order))
    columns = diagram.frame[["family", "params", "flops", "shared"]].to_numpy().tolist()
    assert columns[:2] == [["norm", 6, 0, False], ["conv", 16, 2 * 12 * 4, False]]
    assert columns[2:] == [["activation", 0, 0, False]] * 2


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Tanh(), nn.ReLU()

    def forward(self, x):
        return self.left(x), self.right(x)


class PicksOne(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair, self.last = Pair(), nn.Sigmoid()

    def forward(self, x):
        return self.last(self.pair(x)[1].mT)


@pytest.mark.parametrize("form", [lambda m: m, to_network])
def test_an_item_of_a_tuple_keeps_its_own_arrow(form):
    _, right, turn, last = draw(form(PicksOne()), (2, 3)).drawn.values()
    assert (turn.kind, turn.sources, last.sources) == ("transpose", [right], [turn])


@pytest.mark.parametrize("layers", [3, 4, 9])
def test_a_dense_block_shows_each_layer_feeding_all_later_ones(layers):
    diagram = draw(weightless(lambda: models.DenseNet(4, (layers,) * 2, 8)), (3, 32, 32))
    block = "features.denseblock2."
    first, second, third = (f"{block}denselayer{n}" for n in (1, 2, 3))
    assert {(first, second), (first, third), (second, third), (first, f"{block}cat")} <= arrows(
        diagram
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.ShuffleNetV2([3, 1, 1], [8, 8, 16, 32, 8]),
        lambda: timm.models.MlpMixer(num_blocks=2, embed_dim=8),
        lambda: models.MobileNetV2(inverted_residual_setting=[[2, 8, 4, 2], [2, 16, 1, 2]]),
        lambda: timm.models.EfficientNet(decode_arch_def([["ir_r3_k3_s2_e2_c8_se0.25"]])),
    ],
)
def test_any_label_of_a_diagram_selects_its_layer(build):
    model = weightless(build)
    net = to_network(model)
    paths = {name.replace(".", "/") for name, _ in net.named_modules()}
    for diagram in (draw(model, IMAGE), draw(net, IMAGE)):
        for path, (lines, _) in boxes(diagram).items():
            if path:
                by_path, by_label = net.select(path), net.select(lines[0])
                is_a_path_itself = lines[0].replace(".", "/") in paths
                assert set(by_path) <= set(by_label) or is_a_path_itself, (path, lines)
        for title, remark in re.findall(r"×(\d+) · ([^·…]*) · shapes", repr(diagram)):
            assert len(net.select(remark)) == int(title)


class Endless(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        while True:
            x = self.step(x)


@pytest.mark.parametrize("step", [nn.ReLU(), torch.tanh, lambda x: x.view(1, -1)])
def test_an_endless_forward_pass_is_refused_soon(step, monkeypatch):
    draw(nn.Sequential(nn.ReLU(), nn.Tanh()), (3,))
    monkeypatch.setattr(record, "MAX_CALLS", record.MAX_CALLS // 10)
    monkeypatch.setattr(record, "MAX_OPERATIONS", record.MAX_OPERATIONS // 10)
    start = time.process_time()
    with pytest.raises(ValueError, match=r"calls\. Draw one part"):
        draw(Endless(step), (3, 2, 2))
    assert time.process_time() - start < 2


def test_print_has_plain_names_and_nothing_idle():
    model = nn.Sequential(
        timm.layers.StdConv2d(3, 8, 3, stride=2),
        nn.Dropout(0),
        nn.MaxPool2d(1),
        nn.Upsample(scale_factor=1),
        timm.layers.DropPath(0.1),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(8, 2),
    )
    figure = draw(to_network(model).insert_after("0", nn.Identity), (3, 9, 9), style="paper")
    assert [lines for lines, _ in boxes(figure).values()] == [
        ["Input", "3×9×9"],
        ["Conv 3×3 /2", "8×5×5"],
        ["Conv 3×3", "depthwise", "8×3×3"],
        ["Global avg pool", "8×1×1"],
        ["Dropout", "8"],
        ["Linear", "2"],
    ]
    assert len(arrows(figure)) == 5 and len(figure.frame) == 10 and not figure.legend
    lookalikes = [type(name, (Gated,), {})() for name in ("AdaptiveGate", "DeepAdapter")]
    assert len(draw(nn.Sequential(*lookalikes), (3,), style="paper").drawn) == 2


@pytest.mark.parametrize("style", ["notebook", "paper"])
def test_hiding_and_renaming(style):
    model = weightless(models.resnet18)
    rename = {"fc": NASTY[3], "input": "Photo", models.resnet.BasicBlock: "Unit"}
    figure = draw(model, IMAGE, style=style, hide=["norm", nn.ReLU, "layer3"], rename=rename)
    assert {("conv1", "maxpool"), ("layer2", "layer4")} <= arrows(figure)
    assert not re.search(r">(bn\d|BatchNorm|relu|ReLU)<", figure.svg()) and "Unit ×" in repr(figure)
    assert boxes(figure)["fc"][0][0] == NASTY[3] and ">Photo<" in figure.svg()
    if style == "notebook":
        assert boxes(figure)["layer1"][0][-1] == boxes(draw(model, IMAGE))["layer1"][0][-1]
    with pytest.raises(ValueError, match=r"hide has 'maxpol', which matches no layer.*'maxpool'"):
        draw(model, style=style, hide="maxpol")


@pytest.mark.parametrize("width", [200, 450, 700])
def test_no_row_in_print_cuts_a_skip_connection(width):
    graph = {"stem": nn.Tanh()}
    for n in range(5):
        before = next(reversed(graph))
        graph |= {f"{n}.{at}": nn.Linear(2, 2) for at in range(n + 1)}
        graph[f"add{n}"] = (Add(), [before, -1])
    figure = draw(Network(graph), (2,), depth=-1, style="paper", width=width)
    last, starts = None, []
    for g in ElementTree.fromstring(figure.svg()).iter(f"{SVG}g"):
        last = g.get("data-path") or last
        if g.get("class") == "itk-connector":
            starts.append((g.find(f"{SVG}title").text, last))
    assert starts and all(re.fullmatch(r"from (stem|add\d)", start) for start, _ in starts)
    assert set(Counter(start for start, _ in starts).values()) == {2}


def test_a_unet_in_print_is_a_u():
    graph = {"in0": nn.Conv2d(3, 2, 1), "pool0": nn.MaxPool2d(2), "in1": nn.Conv2d(2, 2, 1)}
    graph |= {"pool1": nn.MaxPool2d(2), "middle": nn.Conv2d(2, 2, 1)}
    for n in (1, 0):
        graph |= {f"up{n}": nn.Upsample(scale_factor=2), f"join{n}": (Concat(), [f"in{n}", -1])}
    root = ElementTree.fromstring(draw(Network(graph), (3, 8, 8), style="paper").svg())
    rects = {g.get("data-path"): g.find(f"{SVG}rect") for g in root.iter(f"{SVG}g")}
    y = {path: float(r.get("y")) + float(r.get("height")) / 2 for path, r in rects.items()}
    assert y["in0"] == y["join0"] < y["in1"] == y["join1"] < y["middle"]


@given(st.lists(st.integers(1, 4), min_size=5, max_size=9).filter(lambda gaps: len(gaps) % 2))
def test_no_arrow_of_a_u_crosses_a_box(gaps):
    gaps[len(gaps) // 2] += 1
    ends = [sum(gaps[:n]) - 1 for n in range(1, len(gaps))]
    count = sum(gaps)
    edges = [(n, n + 1) for n in range(count - 1)]
    edges += [(ends[n], ends[-1 - n]) for n in range(len(ends) // 2)]
    scene = lay_out_u(Flowchart([Box(("x" * (n % 7),) * (1 + n % 3)) for n in range(count)], edges))
    assert len({(s.x + s.width / 2, s.y + s.height / 2) for s in scene.shapes}) == count
    for arrow in scene.arrows:
        for a, b in pairwise(arrow):
            (left, right), (top, bottom) = map(sorted, zip(a, b, strict=True))
            assert not any(
                s.x + 1 < right
                and left < s.x + s.width - 1
                and s.y + 1 < bottom
                and top < s.y + s.height - 1
                for s in scene.shapes
            )


def test_sizes_in_inches_dpi_and_text_in_a_pdf(tmp_path):
    figure = draw(weightless(models.resnet18), IMAGE, style="paper", size=(3.25, 9))
    assert 250 < int(ElementTree.fromstring(figure.svg()).get("width")) <= 3.25 * 96
    with Image.open(figure.save(tmp_path / "a.png", dpi=300)) as png:
        assert 3 * 300 < png.width <= 3.25 * 300 and round(png.info["dpi"][0]) == 300
    raw = figure.save(tmp_path / "a.pdf").read_bytes()
    streams = re.findall(rb"stream\r?\n(x.*?)\r?\nendstream", raw, re.S)
    pdf = raw + b"".join(map(zlib.decompress, streams))
    assert b"/FontFile" in pdf and b"/ToUnicode" in pdf and b"/Image" not in pdf
    assert len(re.findall(rb"T[jJ]\n", pdf)) > 30
    assert 3 * 72 < float(re.search(rb"MediaBox \[ ?0 0 ([\d.]+)", pdf)[1]) <= 3.25 * 72
    tall = DotGraph({n: ({}, [n - 1]) for n in range(30)}, direction="TB", size=2)
    assert int(ElementTree.fromstring(tall.svg()).get("height")) <= 2 * 96
    assert 'size="2,2"' in tall.dot_graph().to_string()
    with pytest.raises(ValueError, match="dpi=2400 would make over 30,000 pixels"):
        DotGraph({n: ({}, [n - 1]) for n in range(30)}, direction="TB").save(
            tmp_path / "b.png", dpi=2400
        )

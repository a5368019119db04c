"""What diagrams say, and that drawing changes nothing."""

import copy
import os
import random
import subprocess
import sys
import threading
import time
from collections import UserDict
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pygraphviz import AGraph
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models

import imgtoolkit as itk
from imgtoolkit.diagram.diagram import draw
from imgtoolkit.diagram.dot import DotGraph
from imgtoolkit.diagram.flowchart import MAX_NODES
from imgtoolkit.graph.builder import Graph
from imgtoolkit.graph.layers import Add, Concat
from imgtoolkit.graph.network import Network, to_network
from imgtoolkit.models.mish import Mish
from imgtoolkit.models.xresnet import xresnet18

SVG = "{http://www.w3.org/2000/svg}"


def weightless(build):
    with torch.device("meta"):
        return build()


def boxes(diagram):
    """The lines of text and the fill of each box, by path."""
    groups = ElementTree.fromstring(diagram.svg()).iter(f"{SVG}g")
    return {
        g.get("data-path"): (
            [t.text for t in g.iter(f"{SVG}text")],
            g.find(f"{SVG}rect").get("fill"),
        )
        for g in groups
        if g.get("class") == "itk-node"
    }


def arrows(diagram):
    """The arrows as pairs of paths, as Graphviz reads them from the DOT text."""
    graph = AGraph(string=diagram.dot_graph().to_string())
    name = {n: (n.attr["tooltip"] or n.attr["label"]).split("\\n")[0] for n in graph.nodes()}
    return {(name[start], name[end]) for start, end in graph.edges()}


@pytest.fixture(scope="module")
def resnet50():
    return weightless(models.resnet50)


@pytest.mark.parametrize("form", [lambda m: m, to_network, lambda m: to_network(m).explode()])
@pytest.mark.parametrize("example", [(3, 224, 224), None])
def test_resnet50_is_two_blocks_however_it_is_given(resnet50, form, example):
    diagram = draw(form(resnet50), example)
    assert "Bottleneck with downsample ×4" in repr(diagram) and "Bottleneck ×12" in repr(diagram)
    assert diagram.html().count("<details") == 2
    assert diagram.n_params == diagram.frame.params.sum() == 25_557_032
    assert boxes(diagram)["conv1"][0] == ["conv1 7×7 /2", *["64×112×112"] * bool(example), "9.41 k"]
    assert boxes(diagram)["bn1"][0] == ["bn1"]


@pytest.mark.parametrize("size", [28, 128])
def test_xresnet_shows_its_activation_and_attention(size):
    model = weightless(lambda: xresnet18(c_out=10, sa=True, act_cls=Mish))
    diagram = draw(model, (3, size, size))
    assert all(title in repr(diagram) for title in ("ResBlock ×4", "with sa", "with shortcut ×3"))
    assert boxes(diagram)["stage1.1.act"][0] == ["act", "Mish"]


def test_shapes_and_flops_match_hooks_and_torchs_counter():
    model, x, shapes = models.squeezenet1_1().eval(), torch.randn(2, 3, 40, 40), {}
    frame = draw(model, x).frame.set_index("path")
    for name, module in model.named_modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, __, y, n=name: shapes.update({n: y.shape[1:]}))
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert frame.flops.sum() * 2 == counter.get_total_flops()
    assert frame.output[list(shapes)].to_dict() == shapes


class Moody(nn.Module):
    """Looks at its values, keeps state and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout()
        self.unused = nn.Linear(2, 2)
        self.seen, self.lock = [], threading.Lock()

    def forward(self, x):
        self.seen.append(random.random() + np.random.rand() + torch.rand(1).item())
        self.conv.weight.data.mul_(2)
        y = self.conv(x.mul_(2))
        return self.drop(self.norm(y)) + y if y.isfinite().all() else y


def test_an_untraceable_model_is_drawn_and_nothing_changes():
    model, x = Moody(), torch.ones(2, 3, 4, 4)
    model.norm.eval().requires_grad_(False)
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    rng = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]
    for example in (x, (3, 4, 4), None):
        diagram = draw(model, example)
        assert diagram.frame.params.sum() == sum(p.numel() for p in model.parameters())
    assert torch.equal(rng[0], torch.get_rng_state())
    assert rng[1:] == (random.getstate(), np.random.get_state()[2])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert modes == [m.training for m in model.modules()] and not model.seen and x.max() == 1
    assert not any("forward" in vars(module) for module in model.modules())
    assert {("conv", "norm"), ("conv", "add"), ("drop", "add")} <= arrows(draw(model, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.jit.script, lambda m: torch.compile(m, backend="eager")]
)
def test_wrapped_models(wrap):
    model = wrap(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    for example in ((3,), None):
        assert draw(model, example).frame.params.sum() == 12
    assert all(module.training for module in model.modules())


def test_lazy_half_and_single_layer_models():
    lazy = nn.Sequential(nn.LazyLinear(2))
    assert draw(lazy, (3,)).n_params == 8 and lazy[0].has_uninitialized_params()
    assert draw(nn.Conv2d(3, 4, 3).half(), torch.ones(1, 3, 5, 5)).frame.output[0] == (4, 3, 3)
    assert draw(nn.Embedding(9, 2), torch.ones(1, 5, dtype=torch.long)).frame.output[0] == (5, 2)
    for empty in (Network({}), nn.Identity(), nn.Sequential()):
        assert "input" in draw(empty, (3,)).svg() and "input" in draw(empty).svg()


@pytest.mark.parametrize("example", [((3,), (3,)), None])
def test_arrows_and_marks_of_a_two_input_network(example):
    fc = nn.Linear(3, 3).requires_grad_(False)
    net = Network({"l": (fc, [0]), "r": {"a": (fc, [0])}, "j": (Concat(), [1, "r/a", "l"])})
    diagram = net.draw(example, depth=-1)
    expected = {("input 0", "l"), ("l", "r/a"), ("input 1", "j"), ("r/a", "j"), ("l", "j")}
    assert arrows(diagram) == expected
    assert boxes(diagram)["l"][0][-1] == "frozen, shared" and diagram.n_params == 12
    assert "<svg" in net._repr_html_()


@pytest.mark.parametrize("example", [((4,), (2,)), None])
def test_a_built_graph_shows_its_own_names_and_no_plumbing(example):
    graph = Graph().add_input_node("x").add_input_node("z")
    graph.add_node("halves", lambda x: x.chunk(2, 1), "x").add_node("act", nn.Tanh(), "halves")
    assert graph._repr_html_() is None
    graph.add_node("sum", Add(), ["halves", "act", "z"]).add_output_node("y", "sum")
    routes = ["x halves", "halves act", "halves sum", "act sum", "z sum", "sum y"]
    assert arrows(graph.draw(example)) == {tuple(route.split()) for route in routes}


def test_colours_follow_families_or_costs():
    one = boxes(draw(nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU())))
    model = nn.Sequential(nn.GELU(), nn.Conv1d(3, 99, 1), nn.Conv1d(99, 1, 1, bias=False))
    other = boxes(draw(model))
    assert (one["0"][1], one["1"][1]) == (other["1"][1], other["0"][1])
    assert one["0"][1] != one["1"][1]
    by_cost = draw(model, (3, 5), color_by="flops")
    assert [boxes(by_cost)[path][1] for path in "012"] == list(
        map(by_cost.legend.get, ("none", "over 30%", "10–30%"))
    )


NASTY = ['say "hi"', "a:b", "a:c", "<b>x</b>", "node", "back\\slash\\", "&amp;", "层", "$x$", "\\N"]


def test_names_stay_text_in_every_format(tmp_path):
    diagram = Network({"<i>": {name: nn.ReLU() for name in NASTY}}).draw((3,), depth=-1)
    assert [boxes(diagram)[f"<i>/{name}"][0][0] for name in NASTY] == NASTY
    assert "<b>x" not in diagram.html() and "<i>" not in diagram.html()
    for ending in ("svg", "png", "pdf", "html", "dot"):
        diagram.save(tmp_path / f"net.{ending}")
    redrawn = AGraph(str(tmp_path / "net.dot")).draw(format="svg", prog="dot")
    assert set(NASTY) <= {text.text for text in ElementTree.fromstring(redrawn).iter(f"{SVG}text")}
    width = int(ElementTree.parse(tmp_path / "net.svg").getroot().get("width"))
    with Image.open(tmp_path / "net.png") as picture:
        assert picture.width == pytest.approx(2 * width, abs=40)
        assert (0xFB, 0x9A, 0x8F) in {color for _, color in picture.convert("RGB").getcolors(10**6)}
    assert (tmp_path / "net.pdf").read_bytes().startswith(b"%PDF")
    assert len(list(tmp_path.iterdir())) == 5


@settings(max_examples=15)
@given(st.lists(st.text(max_size=50), min_size=1, max_size=30, unique=True), st.randoms())
def test_any_graph_is_drawn_whole_within_its_width_without_overlaps(names, rng):
    graph = {
        name: ({"label": name}, rng.sample(names, min(len(names), rng.randint(0, 2))))
        for name in names
    }
    root = ElementTree.fromstring(DotGraph(graph).svg())
    rects = [g.find(f"{SVG}rect") for g in root.iter(f"{SVG}g") if g.get("class") == "itk-node"]
    spans = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in rects]
    assert len(spans) == len(names) and int(root.get("width")) <= 900
    for at, (x, y, w, h) in enumerate(spans):
        assert not any(
            x < a + c and a < x + w and y < b + d and b < y + h for a, b, c, d in spans[:at]
        )


def test_too_much_is_folded_quickly():
    dense = {f"n{n}": (Add(), [0, *(f"n{m}" for m in range(n))]) for n in range(120)}
    long = nn.Sequential(*(nn.ReLU() for _ in range(2000)))
    densenet = weightless(lambda: models.DenseNet(4, (6, 12, 48, 32), 8))
    for diagram in (draw(Network(dense)), draw(long), draw(densenet, (3, 64, 64), depth=-1)):
        start = time.process_time()
        assert "folded" in diagram.html().lower() and len(boxes(diagram)) <= MAX_NODES
        assert time.process_time() - start < 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: draw(m, (4, 8, 8)), r"failed in '0' on a batch of shape \(1, 4, 8, 8\)"),
        (lambda m: draw(m, (4, 99999, 99999)), "failed in '0'"),
        (lambda m: draw(m, "224"), "must be one sample's shape"),
        (lambda m: draw(m, (3, 0, 8)), "at least 1"),
        (lambda m: draw(m, depth=0), "depth=0"),
        (lambda m: draw(m, (4, 8, 8), width=1), "width=1"),
        (lambda m: draw(m, color_by="flops"), "needs an example"),
        (lambda m: draw(m, direction="up"), "'LR', 'TB'"),
        (lambda m: draw(m).save("net.jpg"), "'.svg', '.png'"),
        (lambda m: draw(nn.Sequential), "Call the class"),
        (lambda m: DotGraph({"a": "b"}), "'a' must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(nn.Sequential(nn.Conv2d(3, 4, 3)))


def test_drawing_needs_neither_dali_nor_a_system_graphviz():
    script = (
        "import sys, torch; from imgtoolkit.diagram.diagram import draw;"
        "assert '<svg' in draw(torch.nn.Conv2d(3, 4, 3), (3, 8, 8)).html();"
        "assert not [m for m in sys.modules if m.startswith(('nvidia.dali', 'imgtoolkit.data'))]"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PATH": ""}, check=True)


@pytest.mark.browser
@pytest.mark.parametrize("build", [models.resnet50, models.vit_b_16])
def test_sizes_in_a_real_browser_without_scripts_or_network(chromium, build):
    html = draw(weightless(build), (3, 224, 224)).html()
    assert len(html.encode()) < 200_000
    size = {"width": 900, "height": 600}
    with chromium.new_context(viewport=size, java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.set_content(f'<!doctype html><body style="margin:8px">{html}')
        assert page.locator(".itk-diagram").bounding_box()["height"] <= 500
        assert not page.locator("details:not([open])").count()
        for picture in page.locator("svg").all():
            width = picture.bounding_box()["width"]
            assert width <= 884 and width == float(picture.get_attribute("viewBox").split()[2])
            assert float(picture.get_attribute("font-size")) >= 11
        spills = """g => [...g.querySelectorAll('text')].some(
            text => text.getBBox().width > g.querySelector('rect').getBBox().width)"""
        assert not page.locator("g.itk-node").evaluate_all(f"all => all.some({spills})")
        page.locator("summary").first.click()
        assert not page.locator("details svg").first.is_visible()


class PhotoAndText(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv = nn.Embedding(10, 4), nn.Conv2d(3, 4, 3)

    def forward(self, ids=None, mask=None, pixels=None):
        return self.conv(pixels).mean((2, 3)) @ self.words(ids).mean(1).T


@pytest.mark.parametrize("kind", [dict, UserDict])
@pytest.mark.parametrize("color_by", ["type", "time"])
def test_a_dict_gives_keywords(kind, color_by):
    given = kind(pixels=torch.zeros(2, 3, 8, 8), ids=torch.ones(2, 5, dtype=torch.long))
    assert {"words", "conv"} <= {*itk.draw(PhotoAndText(), given, color_by=color_by).frame["path"]}
    assert itk.draw(nn.Sequential(nn.Conv2d(3, 4, 3)), {"input": (3, 8, 8)}).frame["flops"].sum()
    with pytest.raises(ValueError, match="for its arguments"):
        itk.draw(nn.Bilinear(2, 2, 2), (2,))


@pytest.mark.parametrize("norm", [nn.LazyBatchNorm2d, nn.LazyInstanceNorm2d])
def test_lazy_norms_are_drawn_and_stay_lazy(norm):
    model = nn.Sequential(nn.LazyConv2d(8, 3), norm(), nn.Flatten(), nn.LazyLinear(2))
    assert itk.draw(model, (3, 8, 8)).frame["params"].sum() == 818
    assert itk.draw(model, (3, 8, 8), color_by="time").n_params == 818
    assert all(map(nn.parameter.is_lazy, [*model.parameters(), model[1].running_mean]))

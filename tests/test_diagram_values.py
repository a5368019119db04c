"""Diagrams coloured by numbers."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
from test_diagram import boxes, weightless
from torch import nn
from torchvision import models

from imgtoolkit.diagram import layout
from imgtoolkit.diagram.diagram import draw
from imgtoolkit.diagram.values import LayerValues
from imgtoolkit.graph.network import Network, to_network


def dead(**changed):
    calm = {f"layer{stage}.{block}.relu": 0.05 for stage in (1, 2, 3, 4) for block in (0, 1)}
    return LayerValues(calm | changed, "the dead share", scale="percent")


@pytest.mark.parametrize("form", [lambda m: m, to_network, lambda m: to_network(m).explode()])
@pytest.mark.parametrize("example", [(3, 32, 32), None])
def test_every_box_that_stands_for_the_worst_layer_shows_it(form, example):
    model = form(weightless(models.resnet18))
    diagram = draw(model, example, color_by=dead(**{"layer3.1.relu": 0.97}))
    shown = {path: box for path, box in boxes(diagram).items() if path}
    red = {path for path, (_, fill) in shown.items() if fill == diagram.legend["over 90%"]}
    dotted = {path.replace("/", ".") for path in red}
    assert dotted == {"layer3", "layer1.1.relu", "layer1.1.relu_1"}
    assert shown["layer3"][0][-2:] == ["97%", "1.relu"] and shown["layer2"][0][-2] == "5%"
    assert {diagram.worst(path) for path in red} == {"layer3.1.relu"}
    assert all("layer3.1.relu" in diagram.modules(path) for path in red)
    assert diagram.worst("fc") is None and diagram.modules("fc") == ["fc"]
    assert (diagram.frame.value == 0.97).sum() == 2


@pytest.mark.parametrize("form", [lambda m: m, to_network, lambda m: to_network(m).explode()])
@pytest.mark.parametrize("example", [(3, 32, 32), None])
def test_the_name_of_a_call_colours_only_that_call(form, example):
    values = {"layer3.1.relu#1": 0.1, "layer3.1.relu#2": 0.8, "layer3.1.relu#3": 0.9}
    frame = draw(form(weightless(models.resnet18)), example, color_by=values).frame
    frame = frame.dropna(subset="value")
    assert frame["path"].str.replace("/", ".").tolist() == ["layer3.1.relu", "layer3.1.relu_1"]
    assert frame["value"].tolist() == [0.1, 0.8]


def test_recolouring_takes_a_dict_as_draw_does():
    model, values = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), {"0": 1.0, "1": 2.0}
    wanted = draw(model, color_by=values)
    assert draw(model).recolor(values).svg() == wanted.recolor(values).svg() == wanted.svg()


def test_recolouring_moves_nothing_and_lays_nothing_out(monkeypatch):
    first = draw(weightless(models.resnet18), (3, 32, 32)).recolor(dead())
    before = first.notebook_html()
    monkeypatch.delattr(layout, "run_graphviz")
    second = first.recolor(dead(**{"layer4.0.downsample.1": math.nan}))
    rects = [re.findall(r"<rect x.*? rx", d.notebook_html()) for d in (first, second)]
    assert rects[0] == rects[1] and first.notebook_html() == before
    assert boxes(second)["layer4"][1] == second.legend["NaN or infinite"]


@pytest.mark.parametrize(
    ("options", "name", "text"),
    [
        ({}, "block.c", "100"),
        ({"worst": "low"}, "block.a", "1e-4"),
        ({"worst": "both", "scale": "log", "edges": [0.1, 10]}, "block.a", "1e-4"),
        ({"worst": "both", "scale": "log", "edges": [1e-3, 0.1]}, "block.c", "100"),
        ({"scale": "share"}, "block.c", "101"),
    ],
)
def test_which_member_a_block_shows(options, name, text):
    net = Network({"block": {key: nn.Tanh() for key in "abc"}})
    values = LayerValues({"block.a": 1e-4, "block.b": torch.ones(()), "block.c": 100}, **options)
    diagram = draw(net, depth=1, color_by=values)
    assert diagram.worst("block") == name and text in boxes(diagram)["block"][0]


def test_boxes_folded_for_want_of_room_show_their_worst_too():
    long = nn.Sequential(*(nn.ReLU() for _ in range(500)))
    diagram = draw(long, color_by=LayerValues({"7": 0.0, "321": 1.0}, "<b>", scale="percent"))
    assert ">100%<" in diagram.svg() and ">in 321<" in diagram.svg() and "<b>" not in diagram.svg()


@pytest.mark.parametrize("values", [{}, {"0": 0}, {"0": 2, "1": 2}, {"0": math.inf, "1": 1e-300}])
@pytest.mark.parametrize("scale", ["linear", "log", "percent", "share"])
def test_values_with_no_range(values, scale):
    diagram = draw(nn.Sequential(nn.ReLU(), nn.Tanh()), color_by=LayerValues(values, scale=scale))
    assert all(boxes(diagram)[name][1] in diagram.legend.values() for name in values)


def test_whatever_trains_a_model_can_be_drawn():
    learn = SimpleNamespace(
        model=nn.Sequential(nn.Linear(3, 2)),
        precision="fp32",
        channels_last=None,
        example=lambda n: torch.ones(n, 3),
        layer_values=lambda name: LayerValues({"0": len(name)}, name),
    )
    assert draw(learn).frame.output[0] == (2,)
    assert draw(learn, color_by="gradient").frame.value[0] == 8


@pytest.mark.parametrize(
    ("color_by", "message"),
    [
        (lambda: "dead", "Give draw.. the Learner"),
        (lambda: {"cnov": 1}, "no module or parameter 'cnov'.*'conv'"),
        (lambda: {"conv": torch.ones(2)}, "'conv' must be one number"),
        (lambda: LayerValues({"conv": -1}, scale="log"), "'conv' is negative"),
        (lambda: LayerValues({}, edges=[2, 1]), "must rise"),
    ],
)
def test_bad_values(color_by, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(Network({"conv": nn.Conv2d(1, 1, 1)}), color_by=color_by())

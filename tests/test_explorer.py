"""The network explorer's state, driven through its controls."""

import ipywidgets as widgets
import numpy as np
import pytest
import torch
from test_diagram import boxes
from torch import nn
from torchvision import models

import imgtoolkit as itk
from imgtoolkit.engine.readings import LayerReading
from imgtoolkit.models.xresnet import XResNet
from imgtoolkit.widgets.network import NetworkExplorer, measure, network_explorer

BATCH = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def control(explorer, label):
    rows = (row.children for row in explorer.children if isinstance(row, widgets.Box))
    return next(c for row in rows for c in row if getattr(c, "description", "") == label)


def click(explorer, path):
    assert f'data-path="{path}"' in explorer._picture.html
    explorer._picture.receive({"path": path})


@pytest.fixture
def model():
    return XResNet(1, [2, 1], c_out=3)


def test_clicks_open_blocks_and_select_layers(model):
    explorer = network_explorer(model, (3, 32, 32))
    assert isinstance(explorer, widgets.Box) and explorer.selected is None
    click(explorer, "stage2")
    control(explorer, "Up").click()
    for path in ("stage1", "stage1.1", "stage1.1.convs.0.conv"):
        click(explorer, path)
    assert (explorer.opened, explorer.selected) == ("stage1.1", "stage1.1.convs.0.conv")
    assert explorer.details["params"] == 64 * 64 * 9
    assert explorer.details["flops"] == 2 * 64 * 64 * 9 * 8 * 8
    assert control(explorer, "Layer").value == explorer.selected
    for parent in ("stage1", ""):
        control(explorer, "Up").click()
        assert explorer.opened == parent
    assert control(explorer, "Up").disabled


def test_a_run_of_blocks_opens_too():
    explorer = network_explorer(models.mobilenet_v2(width_mult=0.1), (3, 64, 64))
    click(explorer, "features.7–features.13")
    click(explorer, "features.8")
    assert explorer.opened == "features.8"
    explorer.opened = "features.7–features.13"
    control(explorer, "Up").click()
    assert explorer.opened == "features"


def test_controls_change_the_diagram_and_python_changes_the_controls(model):
    explorer, seen = network_explorer(model, (3, 32, 32)), set()
    seen.add(explorer.diagram.html())
    changes = {"Depth": 2, "Direction": "TB", "Colour by": "flops", "Search": "AvgPool2d"}
    for label, value in changes.items():
        control(explorer, label).value = value
        seen.add(explorer.diagram.html())
    assert len(seen) == 5 and explorer.diagram.html() in explorer._picture.html
    assert explorer.matches == ["stage2.0.shortcut.pool", "avgpool"]
    control(explorer, "Layer").index = 1
    assert explorer.selected == "stage2.0.shortcut.pool"
    explorer.search, explorer.depth, explorer.selected = "", 99, "stem"
    control(explorer, "Open block").click()
    assert explorer.opened == "stem" and control(explorer, "Depth").value == explorer.depth == 5
    with pytest.raises(ValueError, match="nearest is 'stem'"):
        explorer.selected = "stme"


def test_statistics_are_the_real_activations_and_follow_training(model):
    explorer = network_explorer(model, BATCH)
    assert model.training and model.stem[0].bn.num_batches_tracked == 0
    explorer.selected = "stem"
    for _ in range(2):
        with torch.no_grad():
            out = model.eval().stem(BATCH)
        expected = {"mean": out.mean(), "max": out.max(), "zeros": (out == 0).float().mean()}
        for name, value in expected.items():
            assert explorer.details[name] == pytest.approx(value.item(), rel=1e-4)
        nn.init.normal_(model.stem[2].bn.bias)
        control(explorer, "Measure again").click()


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<img src=x>", nn.ReLU())
    explorer = network_explorer(model)
    explorer.selected = "<img src=x>"
    assert "<img src=x" not in explorer._details.value + explorer._picture.html


@pytest.mark.parametrize("depth", [0, 1])
def test_every_search_result_opens_a_block_that_shows_it(model, depth):
    explorer = network_explorer(model, (3, 32, 32))
    explorer.depth, explorer.search = depth, "stage2*"
    for index, path in enumerate(explorer.matches, 1):
        control(explorer, "Layer").index = index
        assert explorer.selected == path
        assert f'data-path="{path}"' in explorer._picture.html or explorer.opened == path


def test_search_finds_what_the_boxes_say():
    net = itk.Network(
        {
            "a": nn.Conv2d(3, 32, 1).requires_grad_(False),
            "b": nn.Conv2d(32, 32, 3, padding=1, groups=32),
            "c": (itk.Add(), ["a", "b"]),
            "d": nn.MaxPool2d(2),
            "e": nn.Conv2d(32, 3, 5, stride=2),
            "f": nn.Upsample(32),
        }
    )
    explorer = network_explorer(net, (3, 32, 32))
    expected = {"3×3": "b", "3x3": "b", "stride 2": "de", "/2": "de", "Add": "c", "Frozen": "a"}
    for query, paths in (expected | {"depthw": "b", "3×32×32": "f", "(": ""}).items():
        control(explorer, "Search").value = query
        assert explorer.matches == list(paths), query


@pytest.mark.parametrize("color_by", ["type", "flops"])
def test_every_line_of_a_box_finds_its_layer(color_by):
    explorer = network_explorer(models.resnet18(), (3, 32, 32))
    explorer.color_by = color_by
    shown = {path: lines for path, (lines, _) in boxes(explorer.diagram).items() if path}
    with explorer.drawing():
        for path, lines in shown.items():
            for explorer.search in lines:
                assert path in explorer.matches, explorer.search


@pytest.fixture
def watched():
    """An explorer of a ResNet in which the first ReLU of `layer3.1` is mostly dead."""
    torch.manual_seed(0)
    model = models.resnet18(num_classes=3)
    model.layer3[1].bn1.bias.data[:205] = -50
    batches = [(torch.randn(8, 3, 32, 32), torch.arange(8) % 3)]
    learn = itk.Learner(model, (batches, None), watch=True, progress=False, precision="fp32")
    learn.fit(1, 1e-6)
    explorer = NetworkExplorer(lambda: measure(model, (3, 32, 32)), lambda: learn)
    yield explorer, learn
    explorer.close()


def test_a_click_selects_the_layer_that_the_box_names(watched):
    explorer, _ = watched
    shown = boxes(explorer.diagram)
    assert shown["layer1.1.relu"][0][-2:] == ["80%", "layer3.1"]
    assert shown["layer1.1.relu_1"][0][-2] != "80%"
    click(explorer, "layer1.1.relu")
    assert (explorer.opened, explorer.details["path"]) == ("", "layer3.1.relu")
    assert control(explorer, "Layer").value == explorer.selected == "layer3.1.relu"
    assert explorer.watched_layer == "layer3.1.relu#1"
    assert 'data-selected="layer1.1.relu"' in explorer._picture.html
    explorer.selected = "layer1.1.relu_1"
    assert explorer.watched_layer == "layer1.1.relu#2"
    explorer.color_by = "type"
    click(explorer, "layer1.1.relu")
    assert (explorer.selected, explorer.watched_layer) == ("layer1.1.relu", "layer1.1.relu#1")


def test_a_saved_reading_that_pools_the_calls_colours_them_all(watched):
    explorer, learn = watched
    values = np.array([[0, 1, 0.8, np.nan, np.nan]])
    pooled = LayerReading.of(("layer3.1.relu",), values, np.zeros((1, 33)))
    learn.history.readings[0] = LayerReading.from_plain(pooled.plain())
    explorer.refresh()
    click(explorer, "layer1.1.relu_1")
    assert (explorer.selected, explorer.watched_layer) == ("layer3.1.relu_1", "layer3.1.relu")
    assert explorer.diagram.frame["value"].count() == 2


def test_nan_weights_are_named(model):
    explorer = network_explorer(model, BATCH)
    assert "NaN" not in explorer.saved_html
    nn.init.constant_(model.stem[1].conv.weight, torch.nan)
    explorer.refresh()
    assert "stem.1.conv.weight hold NaN" in explorer.saved_html

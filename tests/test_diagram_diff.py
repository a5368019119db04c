"""The time of each layer, and the difference between two models."""

import copy
import pickle
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_diagram import arrows, boxes, weightless
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import models

from imgtoolkit.diagram.diagram import draw
from imgtoolkit.diagram.diff import diff
from imgtoolkit.graph.layers import Add, Concat
from imgtoolkit.graph.network import Network, to_network

X = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        time.sleep(forward)
        ctx.backward = backward
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.backward)
        return gradient, None, None


class Slow(nn.Module):
    def __init__(self, forward, backward):
        super().__init__()
        self.seconds = forward, backward

    def forward(self, x):
        return Wait.apply(x, *self.seconds)


def test_planted_delays_are_found_at_their_layers_and_in_their_direction():
    graph = {"conv": nn.Conv2d(3, 3, 1), "a": Slow(0.03, 0), "b": (Slow(0, 0.03), ["conv"])}
    diagram = draw(Network(graph | {"add": (Add(), ["a", "b"])}), X, color_by="time")
    frame = diagram.frame.set_index("path")
    assert frame.forward_ms.idxmax() == "a" and frame.backward_ms.idxmax() == "b"
    assert frame.forward_ms["a"] > 25 > frame.backward_ms["a"]
    assert frame.backward_ms["b"] > 25 > frame.forward_ms["b"]
    assert boxes(diagram)["a"][1] == diagram.legend["over 30%"]


SEEN = []


class Spy(nn.Module):
    def __init__(self, flatten=torch.flatten):
        super().__init__()
        self.conv, self.norm, self.flatten = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), flatten
        self.drop, self.unused = nn.Dropout(), nn.Linear(2, 2)

    def forward(self, x):
        y = checkpoint(self.conv, x.mul_(2), use_reentrant=False)
        SEEN.append((len(y), y.dtype, y.is_contiguous(), self.training))
        return self.flatten(self.drop(self.norm(y)))


def test_layers_are_timed_as_training_runs_them_and_nothing_changes():
    model, x = Spy().eval(), X.clone()
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        frame = draw(model, x, color_by="time", precision="bf16").frame
    assert SEEN[-1] == (4, torch.bfloat16, False, True)
    assert frame.backward_ms[1:4].min() > 0 and frame.params.sum() == 30
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(rng, torch.get_rng_state()) and torch.equal(x, X) and not model.training
    assert all(p.grad is None and p.is_contiguous() for p in model.parameters())

    draw(Spy(lambda y: y.view(len(y), -1)), (3, 8, 8), color_by="time", precision="fp32")
    assert SEEN[-1] == (16, torch.float32, True, True)
    draw(to_network(nn.Sequential(model), example=X), color_by="time", precision="fp32")
    assert SEEN[-1] == (4, torch.float32, False, True)
    learn = SimpleNamespace(
        model=model, precision="fp32", channels_last=False, example=lambda n: X[:n]
    )
    draw(learn, color_by="time")
    assert SEEN[-1] == (4, torch.float32, True, True)


def test_a_closure_over_the_users_own_layer_is_timed_on_the_copy():
    norm = nn.BatchNorm2d(3)
    net = Network({"norm": norm, "again": lambda x: norm(x)})
    assert diff(net, net, X).summary.a["ms"] > 0
    assert norm.num_batches_tracked == 0 == norm.running_mean.sum() and norm.weight.grad is None


def test_timing_says_what_it_needs():
    with pytest.raises(ValueError, match="'time' needs an example"):
        draw(Spy(), color_by="time")
    with pytest.raises(ValueError, match="needs weights"):
        draw(weightless(Spy), X, color_by="time")
    frozen = draw(nn.Linear(2, 2).requires_grad_(False), (2,), color_by="time").frame
    assert frozen.forward_ms[0] > 0 == frozen.backward_ms[0]


def changes(result):
    return dict(zip(result.frame.path, result.frame.change, strict=True))


@pytest.mark.parametrize("example", [(3, 64, 64), None])
def test_a_deeper_resnet_differs_by_its_new_blocks(example):
    small, large = weightless(models.resnet18), weightless(models.resnet34)
    new = {name for name, m in large.named_modules() if not list(m.children())}
    new -= {name for name, _ in small.named_modules()}
    count = sum(p.numel() for p in large.parameters()) - sum(p.numel() for p in small.parameters())
    for a, b, change, sign in [(small, large, "added", 1), (large, small, "removed", -1)]:
        result = diff(a, b, example)
        assert set(result.frame.change) == {change} and len(result.frame) == len(new) + 2 * 8
        assert new <= set(result.frame.path) and result.html().count("<details") == 1
        assert result.summary.change["parameters"] == result.frame.params.sum() == sign * count
        assert boxes(result)["layer3"][0][-1] == f"4 {change}"
    assert not example or result.summary.change["flops"] == result.frame.flops.sum() < 0


@pytest.mark.parametrize("example", [(3, 64, 64), None])
def test_a_model_equals_its_capture(example):
    blocks = models.resnet.Bottleneck(8, 2), models.shufflenetv2.InvertedResidual(8, 8, 1)
    net = to_network(model := nn.Sequential(nn.Conv2d(3, 8, 1), *blocks))
    for other in (model, net, net.explode()):
        result = diff(model, other, example)
        assert result.frame.empty and "the same layers" in repr(result)
        assert "<details" not in result.html()


def test_functions_that_capture_keeps_whole_are_no_change():
    block = models.swin_transformer.SwinTransformerBlock(4, 1, [2, 2], [1, 1])
    edited = to_network(block).replace(nn.GELU, nn.ReLU)
    assert changes(diff(block, edited, (4, 4, 4), timed=False)) == {"mlp/1": "changed"}


def test_edits_are_found_and_marked():
    model = weightless(models.resnet18)
    net = to_network(model, example=(3, 64, 64)).remove("layer2/1/bn1").freeze("conv1")
    net = net.replace("layer3/0/relu", nn.Mish).insert_after("avgpool", nn.Dropout(), name="<b>")
    result = diff(model, net.replace("fc", nn.Linear(512, 3)))
    changed = dict.fromkeys(["conv1", "layer3/0/relu", "fc"], "changed")
    assert changes(result) == changed | {"layer2/1/bn1": "removed", "<b>": "added"}
    details = set(result.frame.detail)
    assert {"now frozen", "ReLU → Mish", "out_features 1000 → 3"} <= details
    assert all(boxes(result)[path][1] == result.legend[c] for path, c in changes(result).items())
    assert ("layer2/1/conv1", "layer2/1/relu") not in arrows(result)
    assert {("layer2/1/conv1", "layer2/1/bn1"), ("layer2/1/bn1", "layer2/1/relu")} <= arrows(result)
    assert pickle.loads(pickle.dumps(result)).html().count("<details") == 2


@given(st.lists(st.sampled_from("kar"), max_size=12), st.integers(1, 4), st.integers(1, 4))
def test_renumbering_is_no_change(fates, group_a, group_b):
    def model(left_out, size):
        layers = [
            nn.LeakyReLU(n + 1.0) if f == "k" else {"a": nn.ELU, "r": nn.Dropout}[f]()
            for n, f in enumerate(fates)
            if f != left_out
        ]
        groups = (nn.Sequential(*layers[at : at + size]) for at in range(0, len(layers), size))
        return Network({f"g{n}": group for n, group in enumerate(groups)})

    result = diff(model("a", group_a), model("r", group_b), depth=-1)
    found = list(result.frame.change)
    assert found.count("added") + found.count("changed") == fates.count("a")
    assert found.count("removed") + found.count("changed") == fates.count("r")
    assert "LeakyReLU" not in set(result.frame.type)
    drawn = {box.key for box in result._panels[0].chart.boxes}
    assert set(result.frame.path[result.frame.change != "removed"]) <= drawn


def test_wiring_constants_and_the_order_of_branches():
    def net(order="ab", joined=("a", "b"), skip="a", scale=0.5):
        branches = {"a": (nn.Linear(2, 2), [0]), "b": (nn.Tanh(), [0])}
        graph = {name: branches[name] for name in order} | {"add": (Add(), ["b", skip])}
        return Network(graph | {"cat": (Concat(), list(joined)), "scale": lambda x: x * scale})

    def found(**options):
        return changes(diff(net(), net(**options), (2,), timed=False))

    assert found(order="ba") == {} and found(scale=0.1) == {"scale": "changed"}
    assert found(skip=0) == {"add": "changed"} and found(joined="ba") == {"cat": "changed"}


def test_the_change_in_time():
    a = nn.Sequential(nn.Conv2d(3, 3, 1))
    result = diff(a, nn.Sequential(*a, Slow(0.02, 0.02)), X)
    assert result.summary.change["ms"] > 30 and "noise" not in result.html()
    assert "Time" not in diff(a, a, X, timed=False).html()

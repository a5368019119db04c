"""Left-out nodes, functions as layers, shapes in edits, and the tools for dicts."""

import pickle
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision import models

import imgtoolkit as itk
from imgtoolkit.graph.dicts import iter_nodes, to_graph
from imgtoolkit.graph.layers import Add
from imgtoolkit.graph.names import short_names
from imgtoolkit.graph.network import Network, explode, to_network

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)


def custom(forward):
    return type("Custom", (Custom,), {"forward": forward})()


def test_a_left_out_shortcut_passes_its_input_on():
    conv = nn.Conv2d(3, 3, 1)
    block = {"in": nn.Identity(), "conv": conv, "pool": (None, ["in"]), "proj": None}
    for last in (-1, "pool", "proj"):
        net = Network({"block": block | {"add": (Add(), ["conv", last])}})
        assert torch.equal(net(X), conv(X) + X) and "block/pool" not in net
    assert torch.equal(net.cut("block/pool")(X), X)


@st.composite
def graphs(draw, depth=2):
    """A random nested graph with left-out nodes, and the same with identities in their place."""
    sparse, full, visible = {}, {}, [0]
    for name in draw(st.lists(st.sampled_from("abcde"), unique=True, min_size=1, max_size=4)):
        name, kind, inner = f"{name}{depth}", draw(st.integers(0, 2 if depth else 1)), []
        inputs = draw(st.none() | st.sampled_from([*visible, -1]).map(lambda ref: [ref]))
        if kind == 2:
            *nodes, inner = draw(graphs(depth - 1))
        else:
            nodes = [lambda x, name=name: (name, x)] * 2 if kind else [None, nn.Identity()]
        sparse[name], full[name] = ((node, inputs) for node in nodes)
        visible = [*visible, name, *(f"{name}/{path}" for path in inner)]
    return sparse, full, visible[1:]


@given(graphs())
def test_none_acts_as_an_identity_wherever_it_is_named(drawn):
    sparse, full, paths = drawn
    expected = Network(full, outputs=paths)(7)
    net = Network(sparse, outputs=paths)
    assert net(7) == net.explode()(7) == expected and Network(sparse)(7) == Network(full)(7)
    everything = {"all": (lambda *values: values, paths)}
    assert Network(dict(iter_nodes(sparse | everything)))(7) == expected


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.relu(self.conv(x)),
        lambda self, x: F.relu(self.conv(x), inplace=True),
        lambda self, x: torch.relu(input=self.conv(x)),
        lambda self, x: self.conv(x).relu(),
        lambda self, x: torch.relu_(self.conv(x)),
        lambda self, x: (y := self.conv(x), y.relu_())[0],
        lambda self, x: (y := self.conv(x), F.relu(y, True))[0],
    ],
)
def test_a_class_selects_the_calls_of_its_function(forward):
    model = custom(forward)
    for net in (to_network(model), to_network(nn.Sequential(model)).explode()):
        assert torch.equal(net.replace(nn.ReLU, nn.Mish)(X), F.mish(model.conv(X)))
        assert torch.equal(net.insert_after(nn.ReLU, nn.Tanh)(X), model(X).tanh())
        assert torch.equal(net.remove(nn.ReLU)(X), model.conv(X))


def test_a_function_gets_the_layer_that_a_call_stands_for():
    model = custom(lambda self, x: F.max_pool2d(F.leaky_relu(self.conv(x), 0.3), 4, stride=2))
    net = to_network(model).replace(nn.LeakyReLU, lambda old: nn.ELU(old.negative_slope))
    net = net.replace(nn.MaxPool2d, lambda old: nn.AvgPool2d(old.kernel_size, old.stride))
    assert torch.equal(net(X), F.avg_pool2d(F.elu(model.conv(X), 0.3), 4, 2))


def test_no_relu_runs_in_an_edited_googlenet():
    model = models.GoogLeNet(aux_logits=False, init_weights=False).inception3a.eval()
    edited = to_network(model).replace(nn.ReLU, nn.Mish)
    with torch.profiler.profile() as profile:
        edited(torch.ones(1, 192, 4, 4))
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::mish"] == 6 and not any("relu" in name for name in counts)


def test_calls_that_an_edit_cannot_reach_are_named():
    opaque = custom(lambda self, x: F.relu(self.conv(x)) if x.sum() else x)
    network = Network({"0": nn.ReLU(), "1": opaque, "2": lambda x: x.relu()})
    with pytest.raises(ValueError, match="also called inside '1' and 1 more"):
        network.replace(nn.ReLU, nn.Mish)
    assert isinstance(network.replace("ReLU", nn.Mish)["0"], nn.Mish)
    with pytest.raises(ValueError, match="'Custom' calls its function, but could not be captured"):
        to_network(opaque).replace(nn.ReLU, nn.Mish)


@pytest.fixture(scope="module")
def resnet():
    return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda net: net.replace("layer1/0/conv1", nn.Conv2d(64, 32, 1)),
            "Replacing 'layer1/0/conv1' breaks 'layer1/0/bn1', which gets 32×.* in place of 64×",
        ),
        (
            lambda net: net.insert_after("layer2/0/bn2", nn.MaxPool2d(2)),
            "Inserting after 'layer2/0/bn2' breaks 'layer2/0/add'",
        ),
        (lambda net: net.remove("conv1"), "Removing 'conv1' breaks 'bn1', which gets 3×"),
        (
            lambda net: net.replace("fc", nn.Linear(5, 2)),
            "Replacing 'fc' fails: the new 'fc' gets 512 after 'flatten'",
        ),
        (
            lambda net: net.replace(
                "layer?/0/conv1", lambda old, path: nn.Conv2d(128, 5, 1) if "3" in path else old
            ),
            "Replacing 'layer3/0/conv1' breaks 'layer3/0/bn1'",
        ),
    ],
)
def test_a_breaking_edit_fails_at_once_and_names_both(resnet, flat, edit, message):
    net, rng = to_network(resnet, example=(3, 64, 64)), torch.get_rng_state()
    with torch.random.fork_rng(), pytest.raises(ValueError, match=message):
        edit(net.explode() if flat else net.freeze("fc"))
    assert resnet.bn1.num_batches_tracked == 0 and resnet.training
    net.replace(nn.ReLU, nn.Tanh)
    assert torch.equal(rng, torch.get_rng_state())


def test_without_an_example_a_breaking_edit_warns_and_can_be_mended(resnet):
    with pytest.warns(UserWarning, match="(?s)'conv1' breaks 'bn1'.*guessed input") as caught:
        to_network(resnet).replace("conv1", nn.Conv2d(3, 8, 1))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        to_network(resnet).replace("conv1", nn.Conv2d(1, 64, 7))
        net = to_network(resnet, example=X).replace("avgpool", nn.AdaptiveAvgPool2d(2), check=False)
        net = net.replace("fc", lambda shapes: nn.Linear(shapes.input[0], 2))
    assert pickle.loads(pickle.dumps(net))(X).shape == (2, 2)


def test_a_function_is_given_the_path_and_the_shapes_of_each_call():
    seen, block = {}, models.resnet.Bottleneck(8, 2)

    def note(old, path, shapes, default=1):
        seen[path] = shapes
        return old

    to_network(block).replace([nn.ReLU, "+"], note, example=(8, 5, 5))
    wide, narrow = (8, 5, 5), (2, 5, 5)
    expected = {"relu": (narrow, narrow), "relu_1": (narrow, narrow), "relu_2": (wide, wide)}
    assert seen == expected | {"add": ((wide, wide), wide)}
    opaque = to_network(custom(lambda self, x: self.conv(x) if x.sum() else x), example=X)
    opaque.replace("conv", note)
    assert seen["conv"].output == (3, 8, 8)
    with pytest.raises(ValueError, match="Shapes need an example"):
        to_network(block).replace("relu", note)
    with pytest.raises(TypeError, match=r"needs 'size'.*`shapes`"):
        to_network(block).replace("relu", lambda old, size: old)
    with pytest.raises(ValueError, match="'conv1' on an example of 3×5×5, before this edit"):
        to_network(block).remove("relu", example=(3, 5, 5))


def test_dicts_of_plain_values_flatten_and_short_names_extend(monkeypatch):
    graph = {"a": (1, ["x"]), "b": {"c": abs, "d": {"e": ([2], [0, "a"])}}, "f": {}, "g": "last"}
    flat = {"a": (1, ["x"]), "b/c": (abs, ["a"]), "b/d/e": ([2], ["b/c", "a"])}
    assert explode(graph) == flat | {"g": ("last", ["b/d/e"])}
    assert explode(explode(graph, 1)) == explode(graph) and "b/d" in explode(graph, 1)
    monkeypatch.setitem(short_names, nn.ReLU, "Actn")
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU())
    assert list(to_graph(model)) == [name for name, _ in iter_nodes(model)] == ["Conv_0", "Actn_1"]
    assert list(to_network(model).select("Actn_1")) == ["1"]


ACT = nn.functional.relu


def helper(x):
    return ACT(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda _, x: ACT(x),
        lambda _, x: helper(x),
        lambda _, x: nn.ReLU()(x),
        lambda _, x, act=torch.relu: act(x),
        lambda self, x: self.acts[0](x),
        lambda self, x: self.static(x),
    ],
)
def test_an_edit_that_would_miss_an_indirect_call_is_refused(call):
    class Block(nn.Module):
        static = staticmethod(torch.relu if "static" in call.__code__.co_names else torch.neg)

        def forward(self, x):
            return call(self, x) if x.sum() > -1e9 else x

    (block := Block()).acts = [torch.relu] * ("acts" in call.__code__.co_names)
    network = itk.to_network(nn.Sequential(nn.ReLU(), nn.GELU(), block))
    with pytest.raises(ValueError, match="also called inside '2'"):
        network.replace(nn.ReLU, nn.Identity)
    assert network.replace(nn.GELU, nn.Identity)(-torch.ones(2)).tolist() == [0, 0]

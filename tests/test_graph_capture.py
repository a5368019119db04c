"""Capturing and editing. The original model is always the oracle."""

import copy
import pickle
import random
import threading

import pytest
import timm
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision import models

from imgtoolkit.diagram.diagram import draw
from imgtoolkit.graph.builder import Graph
from imgtoolkit.graph.executor import node_paths
from imgtoolkit.graph.layers import Add
from imgtoolkit.graph.network import Network, to_network
from imgtoolkit.models.mish import Mish
from imgtoolkit.models.xresnet import XResNet


def results(model, inputs, training):
    """Outputs, gradients and buffers of one seeded pass, which leaves the buffers as they were."""
    saved = [buffer.clone() for buffer in model.buffers()]
    model.train(training).zero_grad()
    torch.manual_seed(1)
    random.seed(1)
    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = [y for y in tree_leaves(model(*(x * 1 for x in inputs))) if y is not None]
    sum(y.sin().sum() for y in outputs).backward()
    grads = {name: weight.grad for name, weight in model.named_parameters()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for buffer, old in zip(model.buffers(), saved, strict=True):
        buffer.copy_(old)
    return outputs, [x.grad for x in inputs], grads, buffers


def assert_same(network, model, *inputs):
    assert list(network.state_dict()) == list(model.state_dict())
    for training in (True, False):
        got, expected = results(network, inputs, training), results(model, inputs, training)
        for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
            assert ours is theirs or torch.equal(ours, theirs)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(c, 4, 3, padding=1) for c in (3, 4))
        self.up = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(2))

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        for up in self.up:
            x = nn.functional.interpolate(x, size=skips[-1].shape[2:])
            x = up(torch.cat([x, skips.pop()], dim=1))
        return x


def small_resnet():
    return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5)


def vision(name, size=32, **options):
    return lambda: models.get_model(name, num_classes=5, **options), size


def from_timm(name, size=32, **options):
    return lambda: timm.create_model(name, num_classes=5, **options), size


TINY = {"depths": (1, 1, 2, 1), "drop_path_rate": 0.3}
ZOO = {
    "resnet": (small_resnet, 32),
    "xresnet": (lambda: XResNet(1, [1, 1, 1, 1], c_out=5, sa=True, act_cls=Mish), 32),
    "unet": (UNet, 16),
    "densenet": (lambda: models.DenseNet(4, (2, 3), 8, drop_rate=0.2, num_classes=5), 32),
    "vit": (lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, 0.1, 0.1, 5), 32),
    "swin": (lambda: models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], dropout=0.1), 32),
    "squeezenet": vision("squeezenet1_1"),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "mobilenet_v2": vision("mobilenet_v2", width_mult=0.25),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "mnasnet": vision("mnasnet0_5"),
    "efficientnet": vision("efficientnet_b0"),
    "googlenet": vision("googlenet", init_weights=False),
    "regnet": from_timm("regnety_002"),
    "convnext": from_timm("convnext_atto", dims=(8, 16, 16, 32), **TINY),
    "deit": from_timm("deit_tiny_distilled_patch16_224", img_size=32, depth=2, drop_path_rate=0.3),
    "mixer": (
        lambda: timm.models.MlpMixer(5, 32, num_blocks=2, embed_dim=16, drop_path_rate=0.2),
        32,
    ),
    "nfnet": from_timm("test_nfnet"),
    "byobnet": from_timm("test_byobnet"),
    "poolformer": (lambda: timm.models.MetaFormer(num_classes=5, dims=(8, 16, 16, 32), **TINY), 32),
    "ghostnet": from_timm("ghostnet_050"),
    "dla": from_timm("dla46x_c"),
    "mobilevit": from_timm("mobilevit_xxs", 64),
    "edgenext": from_timm("edgenext_xx_small"),
    "pvt": from_timm("pvt_v2_b0", **TINY),
    "xcit": from_timm("xcit_nano_12_p16_224", depth=2),
    "eva": from_timm("eva02_tiny_patch14_224", 28, img_size=28, depth=2),
}


@pytest.mark.parametrize("name", ZOO)
def test_architectures_are_captured_exactly_and_drawn(name):
    build, size = ZOO[name]
    torch.manual_seed(0)
    model, x = build(), torch.randn(2, 3, size, size)
    for weight in model.parameters():
        # A head or a scale that starts at zero would hide what comes before it.
        if not weight.any():
            nn.init.normal_(weight, std=0.1)
    attributes = [set(vars(module)) for module in model.modules()]
    network = to_network(model)
    assert attributes == [set(vars(module)) for module in model.modules()]
    flat = network.explode()
    assert len(flat.graph) == 1 if name == "googlenet" else len(flat.graph) > 8
    assert_same(network, model, x)
    assert_same(flat, model, x)
    diagram = draw(model, (3, size, size))
    assert diagram.frame.params.sum() == sum(weight.numel() for weight in model.parameters())
    assert "<svg" in diagram.html()


def test_a_captured_model_pickles_compiles_and_takes_other_sizes():
    model, x = UNet(), torch.randn(1, 3, 21, 13)
    network = pickle.loads(pickle.dumps(to_network(model)))
    assert torch.equal(network(x), model(x))
    torch.compiler.reset()
    assert torch.equal(torch.compile(network, fullgraph=True, backend="eager")(x), model(x))


class Custom(nn.Module):
    """A module whose `forward` is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.fc, self.act, self.function, self.calls = nn.Linear(3, 3), nn.ReLU(), function, 0
        self.nothing = Nothing()

    def forward(self, x):
        return self.function(self, x)


class Nothing(nn.Module):
    def forward(self, x):
        return None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def without_gradient(self, x):
    with torch.no_grad():
        y = self.fc(x)
    return x + y


def counting(self, x):
    self.calls += 1
    return self.fc(x)


def aliasing(self, x):
    y = same = self.fc(x)
    y += x
    return same * y


def maybe_none(self, x):
    mask = self.nothing(x)
    return self.fc(x) if mask is None else x * 2


def writing(self, x):
    y = self.fc(x)
    y[:, 0] = 0
    return y


TRAPS = {
    "values": (lambda self, x: self.fc(x) if x.sum() > 0 else -self.fc(x), False),
    "modes": (lambda self, x: self.fc(x) * (2 if self.training else 3), False),
    "isinstance": (lambda self, x: self.fc(x) if isinstance(x, torch.Tensor) else x, False),
    "is_tensor": (lambda self, x: self.fc(x) if torch.is_tensor(x) else x, False),
    "hasattr": (lambda self, x: x if hasattr(x, "nope") else self.fc(x), False),
    "dtype": (lambda self, x: self.fc(x) if x.dtype is torch.float32 else x, False),
    "python_rng": (lambda self, x: self.fc(x) * (random.random() > -1), False),
    "torch_rng": (lambda self, x: self.fc(x) + torch.rand(3), False),
    "backward": (lambda self, x: Reverse.apply(self.fc(x)), False),
    "hidden_backward": (lambda self, x, reverse=Reverse.apply: reverse(self.fc(x)), False),
    "helper_backward": (lambda self, x: (lambda y: Reverse.apply(y))(self.fc(x)), False),
    "no_grad": (without_gradient, False),
    "state": (counting, False),
    "none": (maybe_none, False),
    "setitem": (writing, False),
    "aliasing": (aliasing, True),
    "dropout": (lambda self, x: nn.functional.dropout(self.fc(x), 0.5, self.training), True),
    "dict": (lambda self, x: {"a": self.fc(x), "b": [x[:, : x.size(1) - 1]]}, True),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_cannot_be_captured_stays_one_node(name):
    function, opens = TRAPS[name]
    inner, x = Custom(function), torch.randn(4, 3)
    model = nn.Sequential(nn.Linear(3, 3), inner)
    network = to_network(model)
    assert inner.calls == 0
    assert ("1/fc" in network) == opens
    assert_same(network, model, x)
    assert_same(to_network(inner), inner, x)


def test_subclasses_hooks_and_two_inputs():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.hooked = Residual(Doubled(3, 3)), nn.Sequential(nn.Linear(3, 3))
            self.hooked.register_forward_hook(lambda module, args, out: out + 1)

        def forward(self, a, b):
            return self.hooked(self.tower(a) - self.tower(b))

    model = Pair()
    network = to_network(model)
    assert list(to_network(model, 0).graph) == ["tower", "tower_1", "sub", "hooked"]
    assert "hooked/0" not in network and "tower/0" in network
    for captured in (network, network.explode()):
        assert_same(captured, model, torch.randn(2, 3), torch.randn(2, 3))


def test_capture_does_not_disturb_a_model_running_in_another_thread():
    other, x, answers = nn.Linear(3, 3), torch.ones(1, 3), []

    def call_from_a_thread():
        thread = threading.Thread(target=lambda: answers.append(other(x)))
        thread.start()
        thread.join()

    to_network(Custom(lambda self, x: call_from_a_thread() or self.fc(x)))
    assert answers and all(torch.equal(answer, other(x)) for answer in answers)


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    return small_resnet().eval()


PICTURES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["nested", "flat"])
def network(request, resnet):
    return to_network(resnet) if request.param == "nested" else to_network(resnet).explode()


def test_every_relu_becomes_mish_and_the_original_is_untouched(network, resnet):
    expected, before = copy.deepcopy(resnet), copy.deepcopy(resnet.state_dict())
    for module in list(expected.modules()):
        if hasattr(module, "relu"):
            module.relu = nn.Mish()
    edited = network.replace(nn.ReLU, nn.Mish)
    assert_same(edited, expected, PICTURES)
    edited.train()(PICTURES).sum().backward()
    torch.optim.SGD(edited.parameters(), 1).step()
    torch.testing.assert_close(resnet.state_dict(), before, rtol=0, atol=0)
    assert not resnet.bn1.training and not torch.equal(edited.fc.bias, resnet.fc.bias)


def test_edits_match_the_same_change_by_hand(network, resnet):
    expected = copy.deepcopy(resnet)
    expected.layer2[0].bn2 = nn.Sequential(expected.layer2[0].bn2, nn.Tanh())
    expected.layer3[0].bn1 = nn.Identity()
    edited = network.insert_after("layer2.0.bn2", nn.Tanh).remove("layer3/*/bn1")
    with torch.no_grad():
        assert torch.equal(edited(PICTURES), expected(PICTURES))
    edited(PICTURES).sum().backward()
    assert all(weight.grad is not None for weight in edited.parameters())
    one = network.replace("layer1/0/relu", nn.Tanh())
    assert [type(one[f"layer1/0/{name}"]) for name in ("relu", "relu_1")] == [nn.Tanh, nn.ReLU]


def test_cuts_match_torchvisions_feature_extractor(network, resnet):
    from torchvision.models.feature_extraction import create_feature_extractor

    paths = {"a": "layer1", "b": "layer3/0/conv2"}
    oracle = create_feature_extractor(resnet, {"layer1": "a", "layer3.0.conv2": "b"}).eval()
    torch.testing.assert_close(network.cut(paths)(PICTURES), oracle(PICTURES))
    early, _ = network.cut(["bn1", "maxpool"])(PICTURES)
    assert early.min() < 0
    assert {key.split(".")[0] for key in network.cut("bn1").state_dict()} == {"conv1", "bn1"}
    assert "fc" in network and "fc.weight" in resnet.state_dict()


def test_freeze_and_new_head(network, resnet):
    tuned = network.freeze(["conv1", "layer[12]", nn.BatchNorm2d]).double()
    tuned = tuned.replace("fc", lambda old: nn.Linear(old.in_features, 2))
    trained = {name.split(".")[0] for name, p in tuned.named_parameters() if p.requires_grad}
    assert trained == {"layer3", "layer4", "fc"} and tuned(PICTURES.double()).shape == (2, 2)
    assert all(weight.requires_grad for weight in resnet.parameters())


def test_edits_reach_inside_opaque_nodes():
    model, x = Custom(lambda self, x: self.act(self.fc(x)) if x.isfinite().all() else x), -PICTURES
    model.lock, x = threading.Lock(), x[0, 0, :, :3]
    network = to_network(model)
    assert torch.equal(network.replace(nn.ReLU, nn.Tanh)(x), model.fc(x).tanh())
    assert torch.equal(network.remove("act")(x), model.fc(x))
    assert torch.equal(network.insert_after("act", nn.Tanh)(x), model(x).tanh())
    assert isinstance(model.act, nn.ReLU)
    with pytest.raises(ValueError, match="Cannot cut: the forward of Custom"):
        network.cut("fc")


def test_edits_follow_paths_ties_functions_and_built_graphs():
    fc, x = nn.Linear(3, 3), torch.randn(2, 3)
    net = Network({"in": {"a": fc, "b": fc}, "sum": (Add(), ["in/a", "in"])})
    a = fc(x).tanh()
    assert torch.equal(net.insert_after("in/a", nn.Tanh())(x), a + fc(a))
    assert len(list(net.replace(nn.Linear, lambda: nn.Linear(3, 3)).parameters())) == 2
    functional = to_network(Custom(lambda self, x: nn.functional.relu(self.fc(x), inplace=True)))
    assert torch.equal(functional.replace("relu", nn.Tanh)(x), functional.fc(x).tanh())
    graph = Graph().add_input_node("x").add_node("fc", fc, "x").add_output_node("y", "fc")
    assert list(node_paths(graph.insert_after("fc", nn.Tanh))) == ["x", "fc", "tanh", "y"]
    assert graph.output_nodes == ["y"] and torch.equal(graph(x), fc(x))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda net: net.replace("layr1", nn.Identity), "No node matches 'layr1'.*'layer1'"),
        (lambda net: net.freeze(nn.GELU), "No node matches 'GELU'"),
        (lambda net: net.remove("layer1/0/add"), "2 inputs"),
        (lambda net: net.replace("relu", torch.tanh), "Give a module"),
        (lambda net: net.cut("avgpol"), "nearest is 'avgpool'"),
        (lambda net: net.explode().replace("layer1", nn.Identity), "only groups"),
    ],
)
def test_bad_edits_say_what_to_do(resnet, edit, message):
    with pytest.raises((ValueError, TypeError), match=message):
        edit(to_network(resnet))

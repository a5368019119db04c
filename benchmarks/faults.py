"""Small networks with one planted fault each, and healthy ones, for `benchmarks/check.py`."""

from collections import OrderedDict

import timm
import torch
import torch.nn.functional as F
import torchvision.models as tv
from torch import nn

import imgtoolkit as itk


def cnn(depth=4, act=nn.ReLU, norm=True):
    parts = OrderedDict()
    for i in range(depth):
        parts[f"conv{i}"] = nn.Conv2d(24 if i else 3, 24, 3, 1 + (i < 2), 1)
        parts |= {f"norm{i}": nn.BatchNorm2d(24)} if norm else {}
        parts[f"act{i}"] = act()
    ends = {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "head": nn.Linear(24, 10)}
    return nn.Sequential(parts | ends)


def resnet():
    return tv.ResNet(tv.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)


def xresnet():
    return itk.xresnet18(c_out=10)


def vit():
    return timm.models.VisionTransformer(32, 8, num_classes=10, embed_dim=48, depth=3, num_heads=3)


class Encoder(nn.Module):
    """torch's own transformer, whose activation is a function."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 32, 8, 8), nn.Linear(32, 10)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first)

    def forward(self, x):
        return self.head(self.block(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


def then(function):
    """Pass a layer's outputs through `function`."""

    def plant(layer):
        forward = layer.forward
        layer.forward = lambda *args, **kwargs: function(forward(*args, **kwargs))

    return plant


def bias(value):
    return lambda layer: nn.init.constant_(layer.bias, value)


def scale(factor):
    return lambda layer: layer.weight.data.mul_(factor)


def each(initialise):
    def plant(model):
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                initialise(layer.weight)
                nn.init.zeros_(layer.bias)

    return plant


def freeze(layer):
    layer.requires_grad_(False)


def add(name, layer):
    return lambda model: model.add_module(name, layer())


def gradient_times(factor):
    return then(lambda x: x.detach() + (x - x.detach()) * factor)


def nothing(model):
    pass


# By name: the network, the module to spoil and how, the kind of finding and the layer it must name.
FAULTS = {
    "detached body": (cnn, "pool", then(torch.detach), "no_gradient", "norm3"),
    "detached stage": (
        resnet,
        "layer2",
        then(torch.detach),
        "no_gradient",
        "layer2.0.downsample.1",
    ),
    "detached MLP": (vit, "blocks.1.mlp", then(torch.detach), "no_gradient", "blocks.1.mlp.fc2"),
    "unused layer": (Encoder, "", add("extra", lambda: nn.Linear(8, 8)), "no_gradient", "extra"),
    "sign": (cnn, "act1", then(torch.sign), "no_gradient", "conv1"),
    "dead ReLU": (cnn, "norm1", bias(-10), "dead", "act1"),
    "dead ReLU, no norms": (lambda: cnn(norm=False), "conv2", bias(-3), "dead", "act2"),
    "dead residual branch": (resnet, "layer2.0.bn1", bias(-8), "dead", "layer2.0.relu"),
    "dead GELU": (vit, "blocks.2.mlp.fc1", bias(-10), "dead", "blocks.2.mlp.act"),
    "dead F.relu": (Encoder, "block.linear1", bias(-10), "dead", "block.linear1"),
    "dead Mish": (lambda: cnn(act=itk.Mish), "norm2", bias(-20), "dead", "act2"),
    "saturated tanh": (lambda: cnn(act=nn.Tanh), "norm1", scale(20), "saturated", "act1"),
    "saturated sigmoid": (lambda: cnn(act=nn.Sigmoid), "norm2", bias(10), "saturated", "act2"),
    "huge weights": (lambda: cnn(norm=False), "conv1", scale(1000), "exploding", "conv1"),
    "huge weights before a norm": (
        resnet,
        "layer3.0.conv1",
        scale(100),
        "exploding",
        "layer3.0.conv1",
    ),
    "huge attention": (vit, "blocks.1.attn.qkv", scale(500), "exploding", "blocks.1.attn.qkv"),
    "unit normal weights": (
        lambda: cnn(6, norm=False),
        "",
        each(nn.init.normal_),
        "exploding",
        "conv3",
    ),
    "scaled activations": (
        vit,
        "blocks.0.norm2",
        then(lambda x: x * 1e4),
        "exploding",
        "blocks.0.norm2",
    ),
    "exploding gradient": (cnn, "act1", gradient_times(1e6), "exploding", "conv1"),
    "tiny weights": (lambda: cnn(norm=False), "conv2", scale(1e-4), "vanishing", "conv2"),
    "small weights, deep": (
        lambda: cnn(8, norm=False),
        "",
        each(lambda x: nn.init.normal_(x, std=0.005)),
        "vanishing",
        "conv2",
    ),
    "deep sigmoids": (lambda: cnn(10, nn.Sigmoid, norm=False), "", nothing, "vanishing", "conv0"),
    "vanishing gradient": (vit, "blocks.0", gradient_times(1e-8), "vanishing", "blocks.0.mlp.fc2"),
    "constant weights": (
        cnn,
        "conv1",
        lambda x: nn.init.constant_(x.weight, 0.1),
        "initialisation",
        "conv1",
    ),
    "log of negatives": (cnn, "norm2", then(torch.log), "nan", "norm2"),
    "NaN weight": (vit, "blocks.1.attn.proj", scale(torch.nan), "nan", "blocks.1.attn.proj"),
    "sqrt at zero": (cnn, "act1", then(lambda x: (x * (x > 1)).sqrt()), "nan", "norm1"),
    "large head": (resnet, "fc", scale(60), "first_loss", "fc"),
    "biased head": (vit, "head", lambda x: x.bias.data[:1].fill_(30), "first_loss", "head"),
    "softmax": (cnn, "", add("softmax", lambda: nn.Softmax(1)), "probabilities", "softmax"),
    "F.softmax": (vit, "", then(lambda x: F.softmax(x, -1)), "probabilities", "head"),
    "sigmoid": (cnn, "", add("sigmoid", nn.Sigmoid), "probabilities", "sigmoid"),
    "input times zero": (resnet, "maxpool", then(lambda x: x * 0), "ignores_input", "maxpool"),
    "dropout of everything": (
        vit,
        "head_drop",
        lambda x: setattr(x, "p", 1.0),
        "ignores_input",
        "head_drop",
    ),
    "attention across the batch": (
        lambda: Encoder(False),
        "",
        nothing,
        "mixes_samples",
        "block.self_attn",
    ),
    "wrong reshape": (cnn, "flat", then(lambda x: x.T.reshape(x.shape)), "mixes_samples", "flat"),
    "pixels to 255": (xresnet, "data", lambda x: x * 60 + 120, "inputs", ""),
    "divided twice": (vit, "data", lambda x: x / 255, "inputs", ""),
    "frozen body": (
        resnet,
        "",
        lambda x: (freeze(x), x.fc.requires_grad_()),
        "frozen_random",
        "conv1",
    ),
    "frozen block": (vit, "blocks.1", freeze, "frozen_random", "blocks.1.attn.qkv"),
}


def _torchvision(name, **options):
    return lambda: tv.get_model(name, num_classes=10, **options)


def _timm(name, **options):
    return lambda: timm.create_model(name, num_classes=10, **options)


def _pretrained(name, freeze):
    return lambda: itk.pretrained_model(name, 10, freeze=freeze, size=64)


HEALTHY = {
    "resnet18": _torchvision("resnet18"),
    "resnet50, zero-initialised": _torchvision("resnet50", zero_init_residual=True),
    "densenet121": _torchvision("densenet121"),
    "mobilenet_v2": _torchvision("mobilenet_v2"),
    "mobilenet_v3_small": _torchvision("mobilenet_v3_small"),
    "efficientnet_b0": _torchvision("efficientnet_b0"),
    "shufflenet_v2_x0_5": _torchvision("shufflenet_v2_x0_5"),
    "squeezenet1_1": _torchvision("squeezenet1_1"),
    "regnet_y_400mf": _torchvision("regnet_y_400mf"),
    "googlenet": _torchvision("googlenet", init_weights=True),
    "alexnet": _torchvision("alexnet"),
    "swin_t": _torchvision("swin_t"),
    "timm seresnet18": _timm("seresnet18"),
    "timm efficientnet_b0": _timm("efficientnet_b0"),
    "timm convnext_atto": _timm("convnext_atto"),
    "timm nf_resnet26": _timm("nf_resnet26"),
    "timm vit_tiny": _timm("vit_tiny_patch16_224", img_size=64),
    "timm mixer_s32": _timm("mixer_s32_224", img_size=64),
    "timm mobilevit_xxs": _timm("mobilevit_xxs"),
    "xresnet18": xresnet,
    "xresnet50, Mish, attention": lambda: itk.xresnet50(c_out=10, sa=True, act_cls=itk.Mish),
    "pretrained resnet18": _pretrained("resnet18.a1_in1k", False),
    "pretrained resnet50, frozen": _pretrained("resnet50.a1_in1k", True),
    "pretrained microsoft/resnet-50": _pretrained("microsoft/resnet-50", False),
    "pretrained DINOv2, frozen": _pretrained("facebook/dinov2-small", True),
}


def batches(size, seed=0):
    """Two batches of smooth noise."""
    generator = torch.Generator().manual_seed(seed)
    x = F.interpolate(torch.randn(32, 3, 6, 6, generator=generator), size, mode="bicubic")
    return list(zip(x.split(16), (torch.arange(32) % 10).split(16), strict=True))


def faulty_learner(name, seed=0, **options):
    make, where, plant = FAULTS[name][:3]
    torch.manual_seed(seed)
    model, data = make(), batches(32, seed)
    if where == "data":
        data = [(plant(x), y) for x, y in data]
    else:
        plant(model.get_submodule(where))
    return itk.Learner(model, (data, None), progress=False, **options)

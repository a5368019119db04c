"""Small training tasks for the LR finder's study. Each is a function of Imagenette's folder.

`TUNED_ON` shaped the suggestion. `HELD_OUT` did not: a task that leads to a change moves over.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import imgtoolkit as itk

PRETRAINED = "resnet18.a1_in1k"


class Task(NamedTuple):
    data: Any
    make: Callable[[], nn.Module]
    optimizer: str
    schedule: Callable[[float], Any] = itk.one_cycle
    epochs: int = 3

    def learner(self, seed):
        torch.manual_seed(seed)
        options = {"optimizer": self.optimizer, "seed": seed, "progress": False}
        return itk.Learner(self.make(), self.data, **options)

    def accuracy(self, lr, seed):
        """In percent, after training at `lr`; zero if that diverges."""
        try:
            history = self.learner(seed).fit(self.epochs, self.schedule(lr))
        except itk.DivergenceError:
            return 0.0
        return 100 * history.frame["accuracy"].iloc[-1]


def in_memory(data, batch_size, body=None):
    """One epoch's tensors, or a frozen body's features of them, to train on many times."""
    with torch.no_grad():
        train, valid = (
            [(body(x) if body else x, y) for x, y in part] for part in (data.train, data.valid)
        )
    samples = TensorDataset(*map(torch.cat, zip(*train, strict=True)))
    return DataLoader(samples, batch_size, shuffle=True, drop_last=True), valid


def fashion(batch_size=32, **options):
    return in_memory(itk.sample_data(**options), batch_size)


def photos(folder, per_class, batch_size, body=None, **options):
    frame = itk.ImageData.from_folder(folder).frame.groupby(["split", "label"]).head(per_class)
    return in_memory(itk.ImageData.from_dataframe(frame, cache=False, **options), batch_size, body)


def digits():
    """scikit-learn's 8×8 digits: 1,200 to train on and 597 to validate."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = ((x - x.mean()) / x.std()).float().view(-1, 1, 8, 8)
    train = DataLoader(TensorDataset(x[:1200], y[:1200]), 24, shuffle=True, drop_last=True)
    return train, [(x[1200:], y[1200:])]


def cnn(activation=nn.ReLU, widths=(16, 32, 64), norm=nn.BatchNorm2d):
    layers = []
    for before, after in pairwise((3, *widths)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), norm(after), activation()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * 16, 10))


def mlp():
    hidden = [nn.Linear(768, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def vit():
    return VisionTransformer(28, 7, num_classes=10, embed_dim=48, depth=2, num_heads=2)


def xresnet(*widths, **options):
    return partial(itk.XResNet, 1, [1] * len(widths), c_out=10, widths=widths, **options)


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 24, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(216, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def vgg():
    layers = []
    for before, after in pairwise((3, 12, 24, 48, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10))


def separable():
    layers = [nn.Conv2d(3, 16, 3, 2, 1)]
    for before, after in pairwise((16, 32, 64, 96)):
        layers += [nn.Conv2d(before, before, 3, 2, 1, groups=before), nn.BatchNorm2d(before)]
        layers += [nn.Conv2d(before, after, 1), nn.BatchNorm2d(after), nn.Hardswish()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))


def fine_tuning(folder, optimizer):
    """A pretrained ResNet-18 with a new head; the last convolution and the head are trained."""
    model = itk.pretrained_model(PRETRAINED, 10).eval()
    body = nn.Sequential(*list(model.children())[:7], model.layer4[0])

    def make():
        block = copy.deepcopy(model.layer4[1])
        block.conv2.requires_grad_(True)
        return nn.Sequential(block, model.global_pool, nn.Linear(512, 10))

    options = itk.pretrained_options(PRETRAINED) | {"size": 64}
    return Task(photos(folder, 80, 32, body, **options), make, optimizer)


def new_head(_):
    """A pretrained ResNet-18, all frozen, under a two-layer head, on another kind of picture."""
    body = itk.pretrained_model(PRETRAINED, 10).eval()
    body.fc = nn.Identity()

    def make():
        head = [nn.BatchNorm1d(512), nn.Linear(512, 128), nn.ReLU(), nn.Dropout(0.25)]
        return nn.Sequential(*head, nn.Linear(128, 10))

    return Task(in_memory(itk.sample_data(size=64), 64, body), make, "adamw", epochs=5)


FLAT, NO_NORM = itk.flat_then_cosine, partial(cnn, norm=nn.Identity)
TUNED_ON = {
    "fashion-cnn-ranger": lambda _: Task(fashion(), partial(cnn, itk.Mish), "ranger", FLAT),
    "fashion-cnn-sgd": lambda _: Task(fashion(), cnn, "sgd"),
    "fashion-cnn-sgd-flat": lambda _: Task(fashion(64), cnn, "sgd", FLAT, epochs=12),
    "fashion-cnn-muon": lambda _: Task(fashion(), cnn, "muon"),
    "fashion-no-norms-sgd": lambda _: Task(fashion(), NO_NORM, "sgd"),
    "fashion-no-norms-ranger": lambda _: Task(fashion(), NO_NORM, "ranger", FLAT, epochs=8),
    "fashion-mlp-sgd": lambda _: Task(fashion(size=16), mlp, "sgd", epochs=8),
    "fashion-vit-adamw": lambda _: Task(fashion(), vit, "adamw", epochs=5),
    "fashion-xresnet-ranger": lambda _: Task(
        fashion(size=16), xresnet(32, 64, act_cls=itk.Mish), "ranger", FLAT
    ),
    "photos-cnn-adamw": lambda folder: Task(
        photos(folder, 300, 32, size=32), partial(cnn, nn.GELU, (16, 24, 32)), "adamw"
    ),
    "photos-xresnet-ranger": lambda folder: Task(
        photos(folder, 400, 64, size=48), xresnet(24, 48, stem_stride=4), "ranger", FLAT
    ),
    "photos-xresnet-sgd": lambda folder: Task(
        photos(folder, 350, 48, size=32), xresnet(16, 32, 64, act_cls=nn.SiLU, stem_stride=2), "sgd"
    ),
    "photos-fine-tuning-adamw": partial(fine_tuning, optimizer="adamw"),
    "photos-fine-tuning-sgd": partial(fine_tuning, optimizer="sgd"),
}
HELD_OUT = {
    "digits-lenet-sgd": lambda _: Task(digits(), lenet, "sgd", epochs=8),
    "fashion-separable-ranger": lambda _: Task(fashion(48), separable, "ranger", FLAT, epochs=6),
    "fashion-new-head-adamw": new_head,
    "photos-vgg-sgd": lambda folder: Task(photos(folder, 500, 64, size=24), vgg, "sgd", epochs=5),
    "photos-separable-adamw": lambda folder: Task(
        photos(folder, 500, 40, size=40), separable, "adamw", epochs=4
    ),
}

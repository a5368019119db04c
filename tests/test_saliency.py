"""`explain`, against the grad-cam package."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import same_weights, tiny_cnn
from model_helpers import tiny_transformer
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

import imgtoolkit as itk
from imgtoolkit.analysis.saliency import explain
from imgtoolkit.models.hugging_face import TransformersClassifier

SIZE = (64, 96)


def tokens(extra, patch):
    return lambda x: x[:, extra:].unflatten(1, [side // patch for side in SIZE]).permute(0, 3, 1, 2)


def channels_last(x):
    return x.permute(0, 3, 1, 2)


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=3, **options)


def from_transformers(kind):
    return lambda: TransformersClassifier(tiny_transformer(kind), 3)


SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}
# The model, and the layer and the reshaping that the package has to be told.
MODELS = {
    "xresnet": (lambda: itk.XResNet(1, [1, 1], c_out=3, widths=(8, 8)), "stage2", None),
    "timm cnn": (from_timm("test_resnet"), "layer4", None),
    "torchvision cnn": (
        lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
        "features",
        None,
    ),
    "network": (lambda: itk.to_network(tiny_cnn()), "2", None),
    "timm vit": (
        from_timm("test_vit", img_size=SIZE, reg_tokens=2),
        "blocks.5.norm1",
        tokens(3, 16),
    ),
    "mean of tokens": (
        from_timm("test_vit", img_size=SIZE, global_pool="avg"),
        "blocks",
        tokens(1, 16),
    ),
    "pooling vit": (
        from_timm("pit_ti_224", img_size=SIZE, depth=[1, 1, 1], stride=4, patch_size=4),
        "transformers.2.blocks.0.norm1",
        tokens(1, 16),
    ),
    "timm swin": (
        from_timm("swin_tiny_patch4_window7_224", img_size=SIZE, **SWIN),
        "norm",
        channels_last,
    ),
    "torchvision swin": (
        lambda: torchvision.models.SwinTransformer(
            [4, 4], window_size=[2, 2], num_classes=3, **SWIN
        ),
        "norm",
        channels_last,
    ),
    "transformers vit": (
        from_transformers("vit"),
        "body.vit.layers.1.layernorm_before",
        tokens(1, 8),
    ),
    "transformers swin": (from_transformers("swin"), "body.swin.layernorm", tokens(0, 8)),
    "dinov2": (from_transformers("dinov2"), "body.dinov2.layernorm", tokens(1, 8)),
}


@pytest.fixture(scope="module")
def data(photos):
    return itk.ImageData.from_folder(photos, size=SIZE, backend="torch", device="cpu")


@pytest.mark.parametrize("kind", MODELS)
def test_maps_are_those_of_the_grad_cam_package(kind, data):
    make, layer, reshape = MODELS[kind]
    torch.manual_seed(0)
    model, (x, _) = make(), next(iter(data.valid))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(x)  # BatchNorm statistics, without which a random CNN's features vanish
    learn = itk.Learner(model.requires_grad_(False), data, device="cpu")
    found = [explain(learn, data.valid.paths, label=name) for name in data.classes]

    compared = 0
    with GradCAM(model.requires_grad_(True), [model.get_submodule(layer)], reshape) as oracle:
        for number, saliency in enumerate(found):
            expected = oracle(x, [ClassifierOutputTarget(number)] * len(x))
            shown = expected.max(axis=(1, 2)) > 0.99
            np.testing.assert_allclose(saliency.maps[shown], expected[shown], atol=0.02)
            compared += shown.sum()
    assert compared >= 5 and explain(learn, x).maps.max(axis=(1, 2)).min() == 1


def test_it_finds_what_a_trained_model_uses_and_changes_nothing(tmp_path):
    def image(colour, top, left):
        pixels = rng.integers(90, 140, (32, 32, 3), np.uint8)
        pixels[top : top + 8, left : left + 8] = colour
        return pixels

    rng = np.random.default_rng(0)
    for name, colour in {"<b>red": (255, 0, 0), "blue": (0, 0, 255)}.items():
        (folder := tmp_path / "spots" / name).mkdir(parents=True)
        for i in range(20):
            Image.fromarray(image(colour, *rng.integers(0, 24, 2))).save(folder / f"{i}.png")
    data = itk.ImageData.from_folder(
        tmp_path / "spots", size=32, resize_mode="squash", batch_size=8
    )
    learn = itk.Learner(
        model := tiny_cnn(2), data, optimizer="adamw", precision="fp32", progress=False, seed=0
    )
    learn.fit(6, 0.03)
    model.train()[0].requires_grad_(False)
    before, state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    (both := image((255, 0, 0), 2, 20))[20:28, 4:12] = (0, 0, 255)
    with torch.inference_mode():
        saliency = explain(learn, [both, both], label=["<b>red", "blue"])
    peaks = [np.unravel_index(heat.argmax(), heat.shape) for heat in saliency.maps]
    assert both[peaks[0]].tolist() == [255, 0, 0] and both[peaks[1]].tolist() == [0, 0, 255]
    assert same_weights(before, model) and torch.equal(state, torch.get_rng_state())
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert [weight.requires_grad for weight in model.parameters()] == [False] * 2 + [True] * 4
    assert (saliency.images == both).all() and "&lt;b&gt;red" in saliency._repr_html_()

    with pytest.warns(UserWarning, match="model="):
        classifier = itk.load_classifier(learn.export(tmp_path / "model"), tiny_cnn(2))
    shipped = explain(classifier, Image.fromarray(both))
    assert shipped.labels == classifier.predict(both)["label"].tolist()
    np.testing.assert_allclose(shipped.maps, explain(learn, both).maps, atol=1e-4)
    with pytest.raises(ValueError, match="The nearest is 'blue'"):
        explain(classifier, both, label="bleu")


def test_own_loaders_take_a_batch_and_a_model_without_places_is_refused(data):
    batches = [(torch.randn(4, 3, 16, 16), torch.tensor([0, 1, 2, 0]))]
    learn = itk.Learner(tiny_cnn(), (batches, batches))
    assert explain(learn, batches[0][0], label="2").overlays.shape == (4, 16, 16, 3)
    with pytest.raises(TypeError, match="Pass a float"):
        explain(learn, data.valid.paths)
    learn = itk.Learner(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), (batches, batches))
    with pytest.raises(ValueError, match="no map to draw"):
        explain(learn, batches[0][0])

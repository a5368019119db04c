"""Our pixels for pretrained weights are those of the weights' own processor."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from model_helpers import tiny_transformer
from PIL import Image

import imgtoolkit as itk
from imgtoolkit.models.heads import Features

QUIET = {"progress": False, "device": "cpu", "precision": "fp32"}
# The model's type, and its processor's class and settings. Most are as their makers publish them.
FAMILIES = {
    "vit": ("ViT", {}),
    "deit": ("DeiT", {}),
    "beit": ("Beit", {"do_center_crop": False, "size": 224}),
    "dinov2": ("Bit", {"size": {"shortest_edge": 256}, "image_std": [0.229, 0.224, 0.225]}),
    "dinov3_vit": ("DINOv3ViT", {}),
    "resnet": ("ConvNext", {"size": {"shortest_edge": 224}, "resample": 3}),
    "convnext": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "clip": ("CLIP", {}),
    "siglip": ("Siglip", {}),
    "mobilevit": ("MobileViT", {"size": {"shortest_edge": 288}}),
    "mobilenet_v2": ("MobileNetV2", {}),
    "efficientnet": ("EfficientNet", {"size": 240, "image_std": [0.47, 0.48, 0.49], "resample": 0}),
    "levit": ("Levit", {}),
    "poolformer": ("PoolFormer", {}),
    "segformer": ("Segformer", {"size": (128, 192), "do_rescale": False, "do_normalize": False}),
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Smooth blotches of colour, wide, tall and small."""
    root, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for i, size in enumerate([(500, 333), (300, 420), (150, 100)]):
        for folder in (root / "train" / str(i), root / "valid" / str(i)):
            folder.mkdir(parents=True)
            blotches = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
            blotches.resize(size, Image.BICUBIC).save(folder / "0.png", compress_level=0)
    return root


def save_processor(folder, kind, shared=False, **changes):
    family, settings = FAMILIES[kind]
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings | changes)
    if shared:  # as transformers 5 saves it for a model that also reads text
        content = {"image_processor": json.loads(processor.to_json_string())}
        (folder / "processor_config.json").write_text(json.dumps(content))
    else:
        processor.save_pretrained(folder)
    return processor


def ours(pictures, options):
    data = itk.ImageData.from_folder(pictures, device="cpu", **options)
    return next(iter(data.valid))[0], [Image.open(path) for path in data.valid.paths]


def levels_apart(x, expected, options):
    assert x.shape == expected.shape
    return ((x - expected).abs().mean((0, 2, 3)) * torch.tensor(options["std"]) * 255).max()


@pytest.mark.parametrize("kind", FAMILIES)
def test_our_pixels_are_the_processors(kind, pictures, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    processor = save_processor(tmp_path, kind, shared=kind in ("clip", "siglip"))
    x, images = ours(pictures, options := itk.pretrained_options(tmp_path))
    expected = processor(images, return_tensors="pt")["pixel_values"]
    # A processor rounds its crop to whole pixels of the resized image, and we of the original.
    assert levels_apart(x, expected.flip(1) if kind == "mobilevit" else expected, options) < 2


@pytest.mark.parametrize(("mode", "share"), [("center", 0.9), ("squash", 1.0), ("squash", 0.875)])
def test_our_pixels_are_timms(mode, share, pictures, tmp_path):
    model = timm.create_model("test_resnet")
    model.pretrained_cfg |= {"crop_mode": mode, "crop_pct": share}
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x, images = ours(pictures, options := itk.pretrained_options(tmp_path))
    assert levels_apart(x, torch.stack([*map(transform, images)]), options) < 2
    assert options.get("resize_mode", "center").startswith(mode)


def test_mobilevit_gets_bgr_also_after_an_export(pictures, tmp_path):
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3}
    torch.manual_seed(0)
    saved = transformers.MobileViTForImageClassification(transformers.MobileViTConfig(**sizes))
    saved.eval().save_pretrained(tmp_path)
    processor = save_processor(tmp_path, "mobilevit", size={"shortest_edge": 64}, crop_size=64)
    data = itk.ImageData.from_folder(pictures, **itk.pretrained_options(tmp_path))
    learn = itk.Learner(itk.pretrained_model(tmp_path, 3), data, **QUIET)
    square = Image.open(data.valid.paths[0]).resize((64, 64))
    x = torch.tensor(np.asarray(square)).permute(2, 0, 1)[None] / 255
    expected = Features(saved)(processor(square, return_tensors="pt")["pixel_values"])
    assert not torch.allclose(Features(saved)(x), expected, rtol=0.01)
    for model in (
        learn.model,
        itk.load_classifier(learn.export(tmp_path / "x.safetensors", force=True)).model,
    ):
        torch.testing.assert_close(Features(model.eval())(x), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (None, "does not state it"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "never run"),
        ({"image_processor_type": "DonutImageProcessor", "size": [64, 64]}, "pads images"),
        ({"image_processor_type": "Siglip2ImageProcessor"}, "tiles or patches"),
        ({"image_processor_type": "BitImageProcessor", "do_center_crop": False}, "size of its own"),
    ],
)
def test_what_cannot_be_repeated_is_refused_until_the_user_chooses(
    settings, reason, photos, tmp_path
):
    tiny_transformer("vit").save_pretrained(tmp_path)
    if settings:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"{reason}.*give size, mean and std"):
        itk.fine_tune(photos, tmp_path, **QUIET)
    if not settings:
        chosen = {"size": 32, "mean": (0.4,) * 3, "std": (0.3,) * 3}
        learn = itk.fine_tune(photos, tmp_path, unfreeze=False, data_options=chosen, **QUIET)
        assert learn.data.stats == (chosen["mean"], chosen["std"])


def test_data_with_the_default_normalisation_gets_the_weights_own(photos, tmp_path, capsys):
    tiny_transformer("vit").save_pretrained(tmp_path)
    save_processor(tmp_path, "vit", size=32)
    data, halves = itk.ImageData.from_folder(photos, size=32), ((0.5,) * 3,) * 2
    learn = itk.fine_tune(data, tmp_path, unfreeze=False, device="cpu")
    assert "is prepared for" in capsys.readouterr().out and data.stats == itk.imagenet_stats
    right = itk.ImageData.from_folder(photos, size=32, mean=halves[0], std=halves[1])
    assert learn.data.stats == right.stats
    opened = itk.fine_tune(photos, tmp_path, unfreeze=False, data_options={"size": 32}, **QUIET)
    for same in (itk.ImageData.from_origin(learn.data.origin), opened.data):
        assert learn.data.origin == same.origin
        assert torch.equal(next(iter(learn.data.valid))[0], next(iter(same.valid))[0])
    chosen = itk.ImageData.from_folder(photos, size=32, mean=(0,) * 3, std=(1,) * 3)
    with pytest.warns(itk.DataWarning, match="another normalisation"):
        assert itk.fine_tune(chosen, tmp_path, unfreeze=False, **QUIET).data.stats == chosen.stats


def test_vit_mae_shows_every_patch(tmp_path):
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}
    config = tiny_transformer("vit_mae", **decoder).config
    (saved := transformers.ViTMAEForPreTraining(config).eval()).save_pretrained(tmp_path)
    saved.config.mask_ratio, x = 0.0, torch.randn(2, 3, 32, 32)
    features = Features(itk.pretrained_model(tmp_path, 2).eval())(x)
    torch.testing.assert_close(features, saved.vit(x).last_hidden_state[:, 0])


@pytest.mark.parametrize("kind", ["clip", "siglip", "siglip2"])
def test_a_model_that_also_reads_text_takes_any_size_or_is_refused_by_name(kind, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, text_config=sizes, vision_config=vision)
    (saved := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    if kind == "siglip2":
        with pytest.raises(ValueError, match="SigLIP 2's NaFlex"):
            itk.pretrained_model(tmp_path, 2)
        return
    x = torch.randn(2, 3, 48, 64)
    tokens = saved.vision_model(x, interpolate_pos_encoding=True).last_hidden_state
    features = Features(itk.pretrained_model(tmp_path, 2, size=(48, 64)).eval())(x)
    torch.testing.assert_close(features, tokens[:, int(kind == "clip") :].mean(1))

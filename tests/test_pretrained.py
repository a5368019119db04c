"""Heads, features and pretrained weights, across timm, torchvision and transformers."""

import json

import pytest
import timm
import torch
import torchvision
from helpers import tiny_cnn
from model_helpers import tiny_transformer

import imgtoolkit as itk
from imgtoolkit.models.architectures import build_model, describe_model
from imgtoolkit.models.heads import (
    Features,
    find_head,
    head_weights,
    layerwise_lr_scales,
    replace_head,
    set_head,
)
from imgtoolkit.optim.optimizers import parameter_groups

FAMILIES = {
    "6": tiny_cnn,
    "fc": lambda: itk.XResNet(1, [1, 1], c_out=3, widths=(8, 8)),
    "head": lambda: timm.create_model("test_vit", num_classes=3, img_size=64),
    "head.fc": lambda: timm.create_model("test_convnext", num_classes=3),
    "head.head.l": lambda: timm.create_model("repvit_m0_9", num_classes=3),
    "classifier.3": lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
    "classifier": lambda: tiny_transformer("vit", image_size=64, num_labels=3),
}


def logits(model, x):
    return getattr(outputs := model(x), "logits", outputs)


@pytest.mark.parametrize("head", FAMILIES)
@torch.no_grad()
def test_the_head_is_linear_in_the_features_and_keeps_its_rows_by_name(head):
    model, x = FAMILIES[head]().eval(), torch.randn(2, 3, 64, 64)
    assert find_head(model) == head
    features = Features(model)(x)
    weight, bias = torch.randn(3, features.shape[1]) / features.std(), torch.randn(3)
    set_head(model, weight, bias)
    torch.testing.assert_close(head_weights(model), (weight, bias))
    torch.testing.assert_close(
        before := logits(model, x), features @ weight.T + bias, atol=1e-3, rtol=1e-4
    )
    replace_head(model, ["new", "c", "newer", "a"], known=["a", "b", "c"])
    torch.testing.assert_close(logits(model, x)[:, [3, 1]], before[:, [0, 2]], atol=1e-3, rtol=1e-4)

    groups = parameter_groups(model, None, layerwise_lr_scales(model, 0.01))
    scale = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    rising = [scale[weight] for weight in model.parameters() if scale[weight] < 1]
    assert rising == sorted(rising) and rising[0] == 0.01
    assert scale[model.get_submodule(head).weight] == 1


def timm_folder(folder, name, **config):
    model = timm.create_model(name)
    model.pretrained_cfg |= config
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "size"),
    [("test_vit", 96), ("levit_128s", 224), ("repvit_m0_9", 96), ("test_mambaout", 96)],
)
def test_a_timm_folder_gets_a_new_head_and_describes_itself(tmp_path, name, size):
    saved = timm_folder(tmp_path, name, mean=(0.1, 0.2, 0.3))
    model, x = itk.pretrained_model(tmp_path, 4).eval(), torch.randn(2, 3, size, size)
    assert model(x).shape == (2, 4) and itk.pretrained_options(tmp_path)["mean"] == (0.1, 0.2, 0.3)
    assert torch.equal(next(model.parameters()), next(saved.parameters()))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert trained and all(len(weight) == 4 for weight in trained)
    rebuilt = build_model(json.loads(json.dumps(describe_model(model)))).eval()
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(rebuilt(x), model(x))


@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet", "swin", "convnext", "dinov3_vit"])
def test_a_transformers_folder_keeps_its_features_and_describes_itself(tmp_path, kind):
    (saved := tiny_transformer(kind).eval()).save_pretrained(tmp_path)
    model, x = itk.pretrained_model(str(tmp_path), 4).eval(), torch.randn(2, 3, 32, 32)
    expected = saved(x).pooler_output if kind == "dinov3_vit" else Features(saved)(x)
    torch.testing.assert_close(Features(model)(x), expected)
    rebuilt = build_model(json.loads(json.dumps(describe_model(model)))).eval()
    rebuilt.load_state_dict(model.state_dict())
    other = torch.randn(2, 3, 48, 64)
    assert model(other).shape == (2, 4)
    torch.testing.assert_close(rebuilt(other), model(other))


def test_a_folders_code_is_never_run_and_missing_weights_are_named(tmp_path):
    tiny_transformer("vit").save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((file := tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.C", "AutoModelForImageClassification": "own.M"}
    file.write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match=r"layers\.2.*would stay random.*freeze=False"):
        itk.pretrained_model(tmp_path, 2)
    with pytest.warns(UserWarning, match="start untrained"):
        itk.pretrained_model(tmp_path, 2, freeze=False)
    file.write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(ValueError, match="never run"):
        itk.pretrained_model(tmp_path, 2)
    assert not (tmp_path / "ran").exists()


def test_wrong_names_and_being_offline_get_a_remedy(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"The nearest is 'resnet18\.a1_in1k'"):
        itk.pretrained_model("resnet18.a1_in1", 2)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        itk.pretrained_model(tmp_path, 2)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("facebook/dinov2-small", "timm/resnet18.a1_in1k"):
        with pytest.raises(OSError, match=f"hf download {name} --local-dir"):
            itk.pretrained_model(name, 2)


def test_a_model_for_one_size_is_built_for_another_or_says_that_it_cannot_be(tmp_path):
    timm_folder(tmp_path / "pit", "pit_ti_224")
    timm_folder(tmp_path / "levit", "levit_128s")
    assert itk.pretrained_model(tmp_path / "pit", 2, size=96)(torch.randn(1, 3, 96, 96)).shape == (
        1,
        2,
    )
    with pytest.raises(ValueError, match="leave size= out"):
        itk.pretrained_model(tmp_path / "levit", 2, size=96)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_pickled_code_and_damaged_weights_are_refused(tmp_path, library):
    class RunsCode:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    if library == "timm":
        timm_folder(tmp_path, "test_resnet")
    else:
        tiny_transformer("resnet").save_pretrained(tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be used"):
        itk.pretrained_model(tmp_path, 2)
    file.unlink()
    torch.save({"weight": RunsCode()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="cannot be used"):
        itk.pretrained_model(tmp_path, 2)
    assert not (tmp_path / "ran").exists()

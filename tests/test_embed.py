"""`embed` gives any layer's features with their images."""

import pytest
import torch
from helpers import point_learner, tiny_cnn
from torch import nn

import imgtoolkit as itk


def test_layers_sources_the_cache_and_a_classifier(photos, tmp_path):
    data, model, seen = itk.ImageData.from_folder(photos, size=12), tiny_cnn().eval(), []
    model.append(nn.LogSoftmax(1))
    learn = itk.Learner(model, data, precision="fp32", progress=False)
    x, _ = next(iter(data.valid))
    with torch.no_grad():
        wanted = {None: model[:5](x), "1": model[:2](x).mean((2, 3)), model[6]: model[:7](x)}
    for layer, features in wanted.items():
        torch.testing.assert_close(learn.embed(layer=layer).features, features)
    frame = learn.embed(data.train).frame
    assert frame.values.tolist() == data.frame.query("split == 'train'")[[*frame]].values.tolist()

    model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    assert len(learn.embed(photos, layer=None)) == 42 and seen == [1], "only a probe is run again"
    nn.init.ones_(model[6].bias)
    torch.testing.assert_close(learn.embed(layer="6").features, model[:7](x).detach())
    with pytest.raises(ValueError, match="no layer '11'"):
        learn.embed(layer="11")

    with pytest.warns(UserWarning, match="model="):
        file = learn.export(tmp_path / "m.safetensors", force=True)
    classifier = itk.load_classifier(file, tiny_cnn().append(nn.LogSoftmax(1)))
    found = classifier.embed([itk.read_image(path) for path in data.valid.paths[:2]], layer="1")
    torch.testing.assert_close(found.features, wanted["1"][:2], atol=0.01, rtol=0.01)
    assert found.frame["path"].tolist() == ["image 0", "image 1"]


def test_plain_loaders_and_channels_last(photos):
    from torchvision.ops import Permute

    found = point_learner().embed(layer="2")
    assert found.features.shape == (41, 32) and found.frame["path"][40] == "sample 40"
    model = nn.Sequential(nn.Conv2d(3, 5, 1), Permute([0, 2, 3, 1]))
    learn = itk.Learner(model, itk.ImageData.from_folder(photos, size=(8, 12)), precision="fp32")
    torch.testing.assert_close(*(learn.embed(layer=name).features for name in "01"))

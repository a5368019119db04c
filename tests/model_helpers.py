"""Tiny models from transformers, with random weights."""

import torch
import transformers

_TOKENS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
_SETTINGS = {
    "resnet": _STAGES | {"embedding_size": 8},
    "convnext": _STAGES | {"num_stages": 2},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
}


def tiny_transformer(kind, **settings):
    """The classifier of that kind or, if it has none, the backbone."""
    own = _SETTINGS.get(kind, _TOKENS | {"intermediate_size": 32})
    config = transformers.AutoConfig.for_model(kind, **own | {"image_size": 32} | settings)
    classifies = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    return auto.from_config(config)

"""Tiny models from transformers, with random weights, and a Hub on this machine to serve them."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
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


def tiny_dinov2(folder):
    """A folder like the default model's."""
    tiny_transformer("dinov2").save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32).save_pretrained(folder)
    return folder


class HubHandler(BaseHTTPRequestHandler):
    def answer(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        own = {"X-Repo-Commit": "c" * 40, "Content-Length": length or len(body), **dict(headers)}
        for name, value in own.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def serve(self):
        hub = self.server
        hub.requests.append(self.path)
        file = hub.folder / self.path.rpartition("/")[2]
        if hub.fault and file.name == hub.faulty_file and hub.fault(self):
            return
        if not file.is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            content = file.read_bytes()
            self.answer(200, {"ETag": hashlib.sha256(content).hexdigest()}, content)

    do_GET = do_HEAD = serve

    def log_message(self, *_):
        pass


@contextmanager
def loopback_hub(folder, cache):
    """A Hub on which every model has the files of `folder`. It lists its `requests`.

    Its `fault(handler)`, if it has one, may answer for its `faulty_file` by returning True.
    """
    from huggingface_hub import constants

    hub = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    hub.folder, hub.requests, hub.fault, hub.ended = folder, [], None, threading.Event()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{hub.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    with hub, pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        try:
            yield hub
        finally:
            hub.ended.set()
            hub.shutdown()

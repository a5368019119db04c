"""Downloads from a Hub on this machine: what is asked for, and what is said when it fails."""

import errno
from unittest.mock import Mock

import pytest
import timm
from huggingface_hub import constants
from model_helpers import loopback_hub, tiny_dinov2

import imgtoolkit as itk

NAME = "owner/model"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    own = tmp_path_factory.mktemp("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), own, safe_serialization=True)
    return {"timm": own, "transformers": tiny_dinov2(tmp_path_factory.mktemp("transformers"))}


@pytest.fixture(params=["transformers", "timm"])
def hub(request, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's tries
    with loopback_hub(folders[request.param], tmp_path) as hub:
        yield hub


def refusal(status, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler: handler.answer(status, named) or True


def cut_short(handler):
    return handler.command == "GET" and not handler.answer(200, length=10**6)


def hang(method):
    return lambda handler: handler.command == method and handler.server.ended.wait()


FAULTS = {
    "gated": (refusal(403, X_Error_Code="GatedRepo"), "it is gated. Accept its terms.*HF_TOKEN"),
    "unknown": (refusal(404, X_Error_Code="RepoNotFound"), "no such model. Check the name"),
    "limited": (refusal(429, Retry_After=90), "rate limit was reached. Wait 90 seconds"),
    "down": (refusal(503), "a fault of its own. Try again later"),
    "cut short": (cut_short, "broke off, and is incomplete"),
    "no answer": (hang("HEAD"), "timed out.*HF_HUB_ETAG_TIMEOUT"),
    "no content": (hang("GET"), "timed out.*HF_HUB_DOWNLOAD_TIMEOUT"),
}


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_its_own_cause_and_remedy_and_leaves_nothing_broken(hub, fault, file):
    if file != "config.json":
        itk.pretrained_options(NAME)
    hub.faulty_file, (hub.fault, said) = file, FAULTS[fault]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=said) as failure:
        if fault.startswith("no "):
            patch.setattr(constants, said.rpartition("*")[2], 0.02)
        itk.pretrained_model(NAME, 2)
    assert "Check the connection" not in str(failure.value) and "[...]" not in str(failure.value)
    hub.fault = None
    assert itk.find_head(itk.pretrained_model(NAME, 2))


def test_a_model_that_was_downloaded_loads_without_the_hub(hub):
    options, head = itk.pretrained_options(NAME), itk.find_head(itk.pretrained_model(NAME, 2))
    hub.shutdown()
    hub.server_close()
    assert itk.pretrained_options(NAME) == options
    assert itk.find_head(itk.pretrained_model(NAME, 2)) == head
    with pytest.raises(OSError, match=r"cannot be reached.*hf download owner/other --local-dir"):
        itk.pretrained_model("owner/other", 2)


def test_a_mirror_need_not_say_why_a_file_is_not_found(hub):
    hub.faulty_file, hub.fault = "config.json", refusal(404)
    with pytest.raises(OSError, match="no such model"):
        itk.pretrained_options(NAME)
    hub.faulty_file = "processor_config.json"
    assert itk.pretrained_options(NAME) == itk.pretrained_options(hub.folder)


def test_a_cache_without_locks_is_not_called_full(hub, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    with pytest.raises(OSError, match=r"no file locks. Set HF_HOME"):
        itk.pretrained_model(NAME, 2)

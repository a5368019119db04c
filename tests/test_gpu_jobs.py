"""Every public job, on a simulated GPU that is not the first, and on a simulated Apple GPU."""

from contextlib import suppress
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import After, point_learner, same_weights, tiny_cnn
from model_helpers import loopback_hub, tiny_dinov2
from simulated_gpu import simulated_gpu

import imgtoolkit as itk
from imgtoolkit.core import distributed

DEVICES = ["cuda:1", "mps"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_dinov2(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def hub(tmp_path):
    with loopback_hub(tmp_path, tmp_path / "hub") as hub:
        yield hub


def opened(photos, device):
    backend = "torch" if device == "mps" else "dali"  # DALI has no wheel for a Mac
    return itk.ImageData.from_folder(photos, size=32, batch_size=16, device=device, backend=backend)


@pytest.mark.parametrize("device", DEVICES)
def test_every_job_runs_on_its_own_device_and_asks_the_hub_nothing(
    device, photos, weights, hub, tmp_path
):
    quiet = {"progress": False, "device": device}
    with simulated_gpu(device=device) as gpu:
        options = {"backend": opened(photos, device).train.backend}
        learn = itk.fine_tune(
            photos, weights, epochs=1, run_dir=tmp_path / "run", data_options=options, **quiet
        )
        assert learn.device == gpu.device and len(learn.run.records) == 2
        found = learn.predict()
        assert (found.frame["predicted"] == found.frame["label"]).mean() > 0.8
        for judged in (itk.audit(learn, progress=False), itk.audit(learn.data, model=weights)):
            assert "label" not in set(judged.frame["issue"])
        assert itk.explain(learn, found.paths[:2]).maps.shape[0] == 2
        untrained = itk.Learner(itk.pretrained_model(weights, 3, freeze=False), learn.data, **quiet)
        assert untrained.check().frame.empty
        assert untrained.lr_find(start=1e-4, steps=20, trials=False).suggestion
        variants = {"a": lambda: itk.Learner(tiny_cnn(), learn.data, **quiet)}
        assert len(itk.compare(variants, 1, 0.01, seeds=2).frame) == 2
        for name in ["model.safetensors", "model.onnx"][: 1 if device == "mps" else 2]:
            shipped = itk.load_classifier(learn.export(tmp_path / name), device=device)
            assert [*shipped.predict(found.paths)["label"]] == [*found.frame["predicted"]]
    assert not hub.requests and gpu.operations.total() > 1000
    assert gpu.contexts == ({1} if device == "cuda:1" else set())


def test_a_users_own_transformers_model_asks_the_hub_nothing(photos, weights, hub, tmp_path):
    def own():
        return transformers.AutoModelForImageClassification.from_pretrained(
            weights, num_labels=3, ignore_mismatched_sizes=True
        )

    with simulated_gpu():
        data, model = opened(photos, "cuda"), own().to("cuda")
        itk.draw(model, (3, 32, 32))
        itk.audit(data, model=model, progress=False)
        itk.Learner(itk.to_network(own()), data, progress=False).fit(1)
        learn = itk.Learner(own(), data, progress=False)
        learn.fit(1)
        learn.export(tmp_path / "model.onnx")
        itk.load_classifier(learn.export(tmp_path / "model.safetensors"), model=own())
        assert not hub.requests
        with suppress(Exception):  # left to itself, it does ask
            own().to("cuda").train()
        assert hub.requests


@pytest.mark.parametrize("device", DEVICES)
def test_the_seed_covers_the_device_that_trains_also_after_a_resume(device, tmp_path):
    with simulated_gpu(device=device) as gpu:
        whole = point_learner(device=device)
        whole.fit(1)
        gpu.generator.seed()
        point_learner(device=device, run_dir=tmp_path).fit(1, callbacks=[After(3)])
        gpu.generator.seed()
        before = gpu.generator.get_state()
        resumed = itk.Learner(whole.model, whole.data, device=device)
        resumed.lr_find(start=1e-4, steps=20, trials=False)
        assert torch.equal(gpu.generator.get_state(), before)
        resumed = point_learner(device=device, run_dir=tmp_path)
        resumed.fit(1, resume=True)
        assert same_weights(resumed.model, whole.model)


def test_the_second_rank_takes_no_memory_on_the_first_gpu(photos, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", join := Mock())
    with simulated_gpu(device="cuda:1") as gpu:
        list(itk.synthetic_loader(2, (3, 8, 8), 1))
        for backend in ("dali", "torch"):
            list(itk.ImageData.from_folder(photos, size=16, backend=backend).train)
        distributed.join_process_group(distributed.default_device())
    assert gpu.contexts == {1}
    assert join.call_args.args == ("nccl",) and join.call_args.kwargs["timeout"].seconds > 3600

"""Every public job, on a simulated GPU that is not the first, and on a simulated Apple GPU."""

import pytest
from helpers import tiny_cnn
from model_helpers import loopback_hub, tiny_dinov2
from simulated_gpu import simulated_gpu

import imgtoolkit as itk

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
        assert learn.check().frame is not None
        assert len(learn.lr_find(steps=10, trials=False).frame) > 5
        variants = {"a": lambda: itk.Learner(tiny_cnn(), learn.data, **quiet)}
        assert len(itk.compare(variants, 1, 0.01, seeds=2).frame) == 2
        for name in ("model.safetensors", "model.onnx"):
            shipped = itk.load_classifier(learn.export(tmp_path / name), device=device)
            assert [*shipped.predict(found.paths)["label"]] == [*found.frame["predicted"]]
    assert not hub.requests and gpu.operations.total() > 1000
    assert gpu.contexts == ({1} if device == "cuda:1" else set())

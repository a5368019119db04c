"""Pipeline options, on both back ends and against torchvision."""

import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import RAW
from nvidia import dali
from nvidia.dali import Pipeline
from PIL import Image
from torchvision.transforms import v2

import imgtoolkit as itk
from imgtoolkit.data.loading import rendering
from imgtoolkit.data.loading.dali import define_pipeline
from imgtoolkit.data.loading.plan import plan_batch


@pytest.fixture(scope="module")
def smooth(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("smooth"), np.random.default_rng(0)
    (root / "one").mkdir()
    for i in range(10):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        coarse.resize((120 + 9 * i, 200 - 8 * i)).save(root / "one" / f"{i}.jpg", quality=98)
    return root


def batches(root, **options):
    data = itk.ImageData.from_folder(root, **{"size": 32, "device": "cpu", **RAW} | options)
    return torch.cat([x for loader in (data.train, data.valid) for x, _ in loader])


@pytest.mark.parametrize(
    "options",
    [
        *({"interpolation": name} for name in ("nearest", "linear", "cubic", "lanczos")),
        {"size": (24, 40), "resize_shorter": 48, "area": (0.1, 0.5), "aspect": (0.5, 2)},
        {"dtype": "fp16", "layout": "HWC", "pad_channels": True},
        {"color_jitter": 0.4, "erase": 0.7},
        {"pad_crop": 4},
    ],
    ids=str,
)
def test_back_ends_agree_cached_or_not(smooth, options):
    reference = batches(smooth, backend="torch", cache=False, **options)
    for backend, cache, error in [
        ("dali", False, 0.01),
        ("dali", True, 0.03),
        ("torch", True, 0.03),
    ]:
        x = batches(smooth, backend=backend, cache=cache, **options)
        assert x.shape == reference.shape and x.dtype == reference.dtype
        assert (x - reference).abs().float().mean() < error
    if "layout" in options:
        assert x.shape[1:] == (32, 32, 4) and x.dtype == torch.float16 and not x[..., 3].any()


def test_validation_is_torchvisions_resize_and_centre_crop(smooth):
    data = itk.ImageData.from_folder(smooth, size=56, resize_shorter=64, cache=False, device="cpu")
    steps = [v2.Resize(64), v2.CenterCrop(56), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(*data.stats)])
    paths = data.frame.query("split == 'valid'")["path"]
    expected = torch.stack([transform(Image.open(path)) for path in paths])
    assert (next(iter(data.valid))[0] - expected).abs().mean() < 0.06


def test_random_crops_keep_to_their_ranges():
    shapes = np.array([[300, 400]] * 5000)
    draws = plan_batch(shapes, (64, 64), itk.PipelineOptions(), np.random.default_rng(0)).draws
    height, width = (draws["box"][:, 2:] * shapes).T
    area, aspect = height * width / 120_000, width / height
    assert 0.35 <= area.min() < 0.36 and 0.9 < area.max() <= 1
    assert 0.75 <= aspect.min() < 0.76 and 1.32 < aspect.max() <= 4 / 3 + 1e-9
    assert draws["flip"].mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("name", ["rand", "trivial"])
def test_policies_change_training_only_and_repeat(smooth, name):
    plain, first, again = (batches(smooth, auto_augment=policy) for policy in (None, name, name))
    assert torch.equal(first, again) and torch.equal(first[8:], plain[8:])
    assert (first[:8] - plain[:8]).abs().mean() > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "torch", "auto_augment": "rand"}, "needs backend='dali'"),
        ({"presize": (500, 500), "device": "cpu"}, "on a GPU"),
        ({"sise": 3}, "Did you mean 'size'"),
        ({"size": 0}, "size"),
        ({"size": 10**6}, "size"),
        ({"batch_size": 0}, "batch_size"),
        ({"interpolation": "bicubic"}, "cubic"),
        ({"area": (0.5, 0.1)}, "low <= high"),
        ({"shard_id": 1}, "together"),
    ],
)
def test_an_option_is_honoured_or_refused(smooth, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        itk.ImageData.from_folder(smooth, **options)


@pytest.mark.parametrize("encoded", [True, False])
def test_the_gpu_graph_decodes_mixed_and_stays_on_the_device(encoded):
    options = itk.PipelineOptions(
        color_jitter=0.2, pad_crop=2, auto_augment="trivial", presize=(900, 900), dtype="fp16"
    )
    plan = plan_batch(np.array([[9, 9]]), (8, 8), options, np.random.default_rng(0))
    gpu = torch.device("cuda", 0)
    pipeline = define_pipeline(options, plan.draws, encoded=encoded, batch_size=2, device=gpu)
    pipeline._build_graph()
    devices = {type(node._op).__name__: node._op.device for node in pipeline._ops}
    assert devices["Resize"] == devices["CropMirrorNormalize"] == "gpu"
    assert devices.get("Image") == ("mixed" if encoded else None) and "ImageSlice" not in devices


def test_the_imagenet_graphs_are_defined_for_a_gpu(smooth):
    for graph in (itk.imagenet_train_graph(smooth, 8), itk.imagenet_valid_graph(smooth, 8)):
        with Pipeline(batch_size=2, num_threads=1, device_id=0) as pipeline:
            pipeline.set_outputs(*(outputs := graph()))
        pipeline._build_graph()
        mixed = [type(node._op).__name__ for node in pipeline._ops if node._op.device == "mixed"]
        assert outputs[0].device == "gpu" and mixed == ["Image"]


def test_an_old_dali_is_refused(smooth, monkeypatch):
    monkeypatch.setattr(dali, "__version__", "2.10.0")
    assert len(batches(smooth)) == 10
    monkeypatch.setattr(dali, "__version__", "2.1.0")
    graph = itk.imagenet_valid_graph(smooth, 8)
    for use in (lambda: batches(smooth), lambda: itk.DALIDataLoader(graph, 2)):
        with pytest.raises(ImportError, match=r"DALI 2\.1\.0 is installed.*pip install"):
            use()
    assert len(batches(smooth, backend="torch")) == 10


def failing(monkeypatch, error, when):
    """Make DALI raise `error` on lists of images that are `when`. Returns those it failed on."""
    run, failed = Pipeline.run, []

    def run_or_fail(pipeline, **inputs):
        if when(inputs["images"]):
            failed.append(inputs["images"])
            raise error
        return run(pipeline, **inputs)

    monkeypatch.setattr(Pipeline, "run", run_or_fail)
    return failed


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("error", "most"), [(RuntimeError("nvJPEG error 5"), 0), (MemoryError("out of memory"), 1)]
)
def test_a_failing_dali_is_given_up_with_one_warning(smooth, monkeypatch, cache, error, most):
    options = {"size": 32, "device": "cpu", "batch_size": 2, "cache": cache, **RAW}
    data = itk.ImageData.from_folder(smooth, **options)
    failed = failing(monkeypatch, error, lambda images: len(images) > most)
    assert "dali on cpu" in repr(data)
    with pytest.warns(itk.DataWarning, match=f"DALI failed: {error}. Pillow") as caught:
        first = torch.cat([x for loader in (data.train, data.valid) for x, _ in loader])
        assert len(list(data.train)) == 4
    assert len(caught) == 1 and len(failed) <= 2 and data.skipped.empty
    assert torch.equal(first, batches(smooth, backend="torch", **options))
    assert all("torch on cpu, since DALI failed" in repr(x) for x in (data, data.train, data.valid))


def test_a_policy_that_dali_cannot_run_is_an_error(smooth, monkeypatch):
    broken = Mock(side_effect=MemoryError("out of memory"))
    monkeypatch.setattr("imgtoolkit.data.loading.dali.define_pipeline", broken)
    with pytest.raises(RuntimeError, match=r"out of memory\. Only DALI can do auto_augment"):
        batches(smooth, auto_augment="rand")


def test_a_file_that_only_dali_refuses_costs_only_itself(smooth, monkeypatch):
    expected = batches(smooth, cache=False)
    data = itk.ImageData.from_folder(smooth, size=32, device="cpu", cache=False, **RAW)
    odd, read = data.train.paths[2], np.fromfile
    monkeypatch.setattr(
        np, "fromfile", lambda path, kind: read(path, kind)[: 99 if path == odd else None]
    )
    with warnings.catch_warnings(action="error"):
        first = next(data.train.batches()).x
        monkeypatch.setattr(rendering, "_gist", None)  # any further failure would need it
        assert torch.equal(next(data.train.batches()).x, first)
    assert (first - expected[:8]).abs().mean() < 0.01 and len(data.train.store.refused) == 1
    assert "dali on cpu" in repr(data) and data.skipped.empty

"""Pipeline options, on both back ends and against torchvision."""

import numpy as np
import pytest
import torch
from helpers import RAW, tiny_cnn
from nvidia.dali import Pipeline
from PIL import Image
from torchvision.transforms import v2

import imgtoolkit as itk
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
    assert devices.get("ImageSlice") == ("mixed" if encoded else None)


def test_the_imagenet_graphs_are_defined_for_a_gpu(smooth):
    for graph in (itk.imagenet_train_graph(smooth, 8), itk.imagenet_valid_graph(smooth, 8)):
        with Pipeline(batch_size=2, num_threads=1, device_id=0):
            assert graph()[0].device == "gpu"


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_pictures(smooth):
    x = batches(smooth, device="cuda", color_jitter=0.2, presize=(300, 300))
    assert (
        x.is_cuda and (x.cpu() - batches(smooth, color_jitter=0.2, cache=False)).abs().mean() < 0.02
    )
    assert next(iter(itk.synthetic_loader(2, (3, 4, 4), 1)))[0].is_pinned()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_gpu_trains(photos, precision):
    data = itk.ImageData.from_folder(photos, size=16, batch_size=8, device="cuda")
    learn = itk.Learner(tiny_cnn(), data, optimizer="adamw", precision=precision, progress=False)
    assert learn.fit_one_cycle(8, 0.05).frame["accuracy"].iloc[-1] > 0.8

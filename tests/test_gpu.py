"""What a GPU must get right. Each test runs on a simulated device, and on a real one if there is.

This file needs neither DALI nor Jupyter: `pytest tests/test_gpu.py -m gpu` skips what uses them.
"""

from contextlib import nullcontext

import pytest
import torch
from data_helpers import scene
from helpers import RAW, numbered_folder, numbers_in, points, tiny_cnn
from PIL import Image
from torch import nn

import imgtoolkit as itk
from imgtoolkit.data.images import store
from imgtoolkit.data.loading.rendering import dali_is_installed

pytestmark = pytest.mark.filterwarnings("ignore:There is only one class")
needs_dali = pytest.mark.skipif(not dali_is_installed(), reason="needs DALI")
BACKENDS = [pytest.param("dali", marks=needs_dali), "torch"]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """A context in which "cuda" works."""
    if request.param == "real":
        return nullcontext
    pytest.importorskip("nvidia.dali")
    from simulated_gpu import simulated_gpu

    return simulated_gpu


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Smooth JPEGs, one of them stored sideways, and two files that nvJPEG cannot decode."""
    (folder := tmp_path_factory.mktemp("scenes") / "one").mkdir()
    for i in range(8):
        exif = Image.Exif()
        exif[0x0112] = 6 if i == 3 else 1
        scene(i, (120 + 9 * i, 200 - 8 * i)).save(folder / f"{i}.jpg", subsampling=0, exif=exif)
    scene(8, (150, 110)).save(folder / "8.png")
    scene(9, (110, 150)).save(folder / "9.webp")
    return folder.parent


def pictures(root, channels_last=False, **options):
    data = itk.ImageData.from_folder(root, **{"size": (32, 40), "batch_size": 4, **RAW} | options)
    loaders = (data.train, data.valid)
    return [batch.x for own in loaders for batch in own.batches(channels_last=channels_last)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options",
    [
        {"color_jitter": 0.2, "erase": 0.7, "channels_last": True},
        {"pad_crop": 3, "cache": True, "transform": lambda x: 255 - x, "channels_last": True},
        {"dtype": "fp16", "layout": "HWC", "pad_channels": True, "erase": 0.7},
    ],
    ids=["files", "cached", "HWC"],
)
def test_a_gpu_gives_the_cpus_pictures(gpu, scenes, backend, options):
    options = {"cache": False} | options
    expected = pictures(scenes, device="cpu", backend="torch", **options)
    sizes = {"presize": (300, 300)} if backend == "dali" else {}
    with gpu():
        found = pictures(scenes, device="cuda", backend=backend, **options, **sizes)
        layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
        assert all(x.is_cuda and x.is_contiguous(memory_format=layout) for x in found)
        errors = (torch.cat(found).cpu() - torch.cat(expected)).abs().float().flatten(1).mean(1)
    assert len(errors) == 10 and errors.max() < 0.02


@needs_dali
def test_batches_outlast_later_ones_and_their_loader(gpu, tmp_path):
    numbered_folder(tmp_path, 11, 3)
    with gpu():
        data = itk.ImageData.from_folder(tmp_path, size=8, batch_size=4, cache=False, **RAW)
        seen = [(x, y, numbers_in(x)) for _ in range(3) for x, y in data.train]
        assert "dali on cuda" in repr(data)
        del data
        assert all(x.is_contiguous() and numbers_in(x) == then for x, _, then in seen)
        assert all(y.tolist() == [n % 3 for n in then] for _, y, then in seen)
    assert sorted(n for *_, then in seen for n in then) == sorted([*range(11)] * 3)


@needs_dali
def test_only_what_nvjpeg_cannot_decode_is_cached(gpu, scenes, photos, monkeypatch):
    with gpu():
        first = torch.cat(pictures(scenes)).cpu()
        monkeypatch.delattr(store, "read_resized")
        monkeypatch.delattr(store, "read_region")
        assert torch.equal(torch.cat(pictures(scenes)).cpu(), first)
        mixed, jpegs = (itk.ImageData.from_folder(root).train.store for root in (scenes, photos))
    assert jpegs.cache is None and mixed.shrink_to is None
    assert mixed.cache.path.stat().st_size == pytest.approx(2 * 150 * 110 * 3, abs=100)


@needs_dali
def test_the_imagenet_graphs_run(gpu, photos):
    with gpu():
        for graph in (itk.imagenet_train_graph(photos, 8), itk.imagenet_valid_graph(photos, 8)):
            with pytest.MonkeyPatch.context() as patch:
                if gpu is not nullcontext:
                    patch.setattr("imgtoolkit.data.adapters.dali_graphs.device_id", lambda _: None)
                x, y = map(torch.cat, zip(*itk.DALIDataLoader(graph, 16), strict=True))
            assert x.is_cuda and y.is_cuda and y.bincount().tolist() == [14] * 3
            reddest = (x[:, 0] - x[:, 1:].mean(1)).mean((1, 2)).topk(14).indices
            assert y[reddest].tolist() == [2] * 14


def test_muon_takes_the_cpus_steps(gpu):
    def moves(device):
        torch.manual_seed(0)
        filters = [nn.Conv2d(4, n, k) for n, k in [(4, 3), (9, 1), (4, 3), (6, 3)]]
        model = nn.Sequential(*filters, nn.Linear(4, 9)).to(memory_format=torch.channels_last)
        start, weights = torch.cat([p.flatten() for p in model.parameters()]), []
        weights += model.to(device).parameters()
        groups = [{"params": weights[:3], "lr": 0.05, "weight_decay": 0.5}, {"params": weights[3:]}]
        muon = itk.Muon(groups, 0.02)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            muon.step()
        return torch.cat([p.flatten() for p in weights]).cpu() - start

    expected = moves("cpu")
    with gpu():
        assert (moves("cuda") - expected).norm() < 0.03 * expected.norm()


class Overflows(itk.Callback):
    """Makes the gradients of the third step infinite, and leaves its loss as it is."""

    def after_loss(self, learn):
        if learn.position.step == 2:
            learn.step.outputs.register_hook(lambda gradient: gradient * torch.inf)


@pytest.mark.parametrize("optimizer", ["ranger", "muon", "sgd", "adamw", torch.optim.RMSprop])
def test_an_overflow_in_fp16_spoils_nothing(gpu, optimizer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    options = {"precision": "fp16", "grad_clip": 5.0, "callbacks": [Overflows()], "progress": False}
    with gpu():
        learn = itk.Learner(model, (points(), None), optimizer=optimizer, **options)
        losses = learn.fit(2, 0.05).frame["train_loss"]
        assert learn._setup.engine.scaler.get_scale() < 2**16 and losses[1] < losses[0]
        held = [x for own in learn.optimizer.state.values() for x in own.values()]
        assert held and all(x.isfinite().all() for x in held if torch.is_tensor(x))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_gpu_trains_without_waiting(photos, backend, precision, optimizer):
    class Strict(itk.Callback):
        def after_step(self, learn):
            is_inside = learn.position.epoch and learn.position.batch < learn.position.batches
            torch.cuda.set_sync_debug_mode("error" if is_inside else "default")

    data = itk.ImageData.from_folder(photos, size=16, batch_size=8, backend=backend)
    options = {"optimizer": optimizer, "precision": precision, "progress": False}
    learn = itk.Learner(tiny_cnn(), data, callbacks=[Strict()], **options)
    try:
        assert learn.fit_one_cycle(8, 0.05).frame["accuracy"].iloc[-1] > 0.8
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert f"{backend} on cuda" in repr(data)
    assert next(iter(itk.synthetic_loader(2, (3, 4, 4), 1)))[0].is_pinned()

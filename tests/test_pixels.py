"""Deep values, colour profiles, HEIC, resize modes, the user's transform, and large photos."""

import json
import random
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from data_helpers import heard, quietly, scene
from helpers import RAW, python
from PIL import Image, ImageCms
from torchvision.transforms import v2

import imgtoolkit as itk
from imgtoolkit.data.images import reading, resizing
from imgtoolkit.data.loading import rendering
from imgtoolkit.data.loading.preprocessing import describe_preprocessing, loader_from_description

from_folder = itk.ImageData.from_folder
ROUTES = [{"backend": b, "cache": c} for b in ("dali", "torch") for c in (False, True)]


def two_classes(root, write):
    """`write(path, i)` makes file `i` of four, which `valid_fraction=0` keeps in this order."""
    for i in range(4):
        (root / "ab"[i // 2]).mkdir(exist_ok=True)
        write(root / "ab"[i // 2] / str(i), i)
    return root


def seen(data):
    """Every image as validation shows it, N×H×W×3 in 0–255, and the same through an export."""
    loader = data.loader_for(data.frame["path"])
    description = json.loads(json.dumps(describe_preprocessing(data.valid)))
    exported = loader_from_description(loader.paths, description, 64, data.device)
    x = next(iter(loader))[0]
    assert torch.equal(x, next(iter(exported))[0])
    return 255 * x.permute(0, 2, 3, 1).cpu().numpy()


def write_rgb16(path, values):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("dtype", "values", "expected", "doubted"),
    [
        ("u2", [0, 100, 500, 1000], (0, 1023), True),
        ("u2", [10, 200, 2000, 4000], (0, 4095), True),
        ("rgb16", [10, 200, 2000, 4000], (0, 4095), True),
        ("i4", [-1000, 0, 400, 3000], (-1000, 3000), True),
        ("f4", [0.5, 20, 300, 1000], (0, 1000), True),
        ("f4", [-1, -0.5, 0.5, 1], (-1, 1), True),
        ("f4", [0.9, 20, 100, 250], (0, 255), False),
        ("f4", [0, 0.2, 0.5, 1], (0, 1), False),
        ("u2", [0, 1000, 30000, 60000], (0, 65535), False),
    ],
)
def test_deep_images_share_one_scale(tmp_path, dtype, values, expected, doubted):
    def write(path, i):
        if dtype == "rgb16":
            return write_rgb16(path.with_suffix(".png"), np.full((20, 20, 3), values[i]))
        return Image.fromarray(np.full((20, 20), values[i], dtype)).save(path.with_suffix(".tif"))

    root, options = two_classes(tmp_path, write), {"valid_fraction": 0, **RAW}
    for route in ROUTES:
        data, said = heard(from_folder, root, **options, **route)
        assert (f"to {values[-1]}" in said and f"value_range=({expected[0]}" in said) == doubted
        wanted = np.interp(values, expected, (0, 255))
        np.testing.assert_allclose(seen(data).mean((1, 2, 3)), wanted, atol=0.6)
    window = (values[1], values[2])
    data = quietly(from_folder, root, value_range=window, cache=True, **options)
    x = torch.cat([batch.x[batch.rows.argsort()] for batch in data.train.batches()])
    assert x.mean((1, 2, 3)).tolist() == pytest.approx([0, 0, 1, 1], abs=1e-4)
    assert itk.read_image(data.frame["path"][2], value_range=window).min() == 255


def test_a_value_range_is_checked(photos):
    assert "value_range is not used" in heard(from_folder, photos, value_range=(0, 9))[1]
    for wrong in (4095, (5, 5), (0, float("nan"))):
        with pytest.raises(ValueError, match="black, white"):
            from_folder(photos, value_range=wrong)


def test_profiles_are_applied_and_srgb_stays_on_the_fast_path(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ").replace(b"_XYZ", b"gXYZ")
    kinds = [(".jpg", srgb), (".jpg", swapped), (".png", swapped), (".png", b"damaged")]
    red = Image.new("RGB", (20, 20), (200, 40, 10))
    root = two_classes(
        tmp_path, lambda path, i: red.save(path.with_suffix(kinds[i][0]), icc_profile=kinds[i][1])
    )
    stored, green = [200, 40, 10], [40, 200, 10]
    for route in ROUTES:
        for applied, expected in [(True, [stored, green, green, stored]), (False, [stored] * 4)]:
            data = quietly(
                from_folder, root, valid_fraction=0, color_profiles=applied, **RAW, **route
            )
            np.testing.assert_allclose(seen(data)[:, 0, 0], expected, atol=3)
    assert data.train.store.images.facts["has_profile"].tolist() == [False, True, True, False]
    Image.new("RGBA", (4, 4), (200, 40, 10, 128)).save(
        file := tmp_path / "clear.png", icc_profile=swapped
    )
    np.testing.assert_allclose(itk.read_image(file)[0, 0], (np.array(green) + 255) / 2, atol=2)


def test_heic_is_read_or_its_extra_is_named(tmp_path):
    import pillow_heif

    pillow_heif.from_pillow(scene(0, (64, 48))).save(file := tmp_path / "photo.heic", quality=95)
    assert np.abs(itk.read_image(file) - np.asarray(scene(0, (64, 48)), int)).mean() < 6
    script = f"""
import sys; sys.modules["pillow_heif"] = None
from imgtoolkit import read_image
try: read_image({str(file)!r})
except ValueError as error: print(error)"""
    assert "imgtoolkit[heic]" in python("-c", script)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_pad_and_squash_show_both_ends_of_a_strip(tmp_path, route):
    strip = np.full((32, 128, 3), 100, np.uint8)
    strip[:, :16, 0] = strip[:, -16:, 2] = 250
    root = two_classes(tmp_path, lambda path, _: Image.fromarray(strip).save(f"{path}.png"))
    options = {"size": 32, "valid_fraction": 0, **RAW, **route}
    data, said = heard(from_folder, root, **options)
    assert "resize_mode='pad'" in said and seen(data).max() < 101
    quietly(from_folder, root, **options | {"size": (16, 64)})
    for mode, rows in [("squash", range(32)), ("pad", range(12, 20))]:
        data = quietly(from_folder, root, resize_mode=mode, **options)
        expected = np.zeros((32, 32, 3))
        expected[rows] = Image.fromarray(strip).resize((32, len(rows)), Image.Resampling.BILINEAR)
        assert np.abs(seen(data) - expected).max() < 8
        x, _ = next(iter(data.train))
        assert (x[:, ::2].amax((2, 3)) > 0.9).all(), "training sees both ends too"


def test_a_description_gains_only_what_is_not_the_default(photos):
    plain = describe_preprocessing(from_folder(photos, transform=torch.clone).valid)
    assert len(plain) == 11
    squashed = describe_preprocessing(from_folder(photos, resize_mode="squash").valid)
    assert squashed.keys() - plain.keys() == {"resize_mode"}


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16", "layout": "HWC", "pad_channels": True}])
def test_a_transform_gets_bytes_and_changes_training_only(photos, options):
    def batches(**own):
        data = from_folder(photos, size=16, **options | own)
        return next(iter(data.train))[0], next(iter(data.valid))[0]

    given = []
    plain, mirrored = batches(), batches(transform=lambda x: given.append(x) or x.flip(3))
    raw = batches(**RAW, dtype="fp32", layout="CHW", pad_channels=False)[0]
    assert len(given) == 1 and torch.equal(given[0], (255 * raw).round().to(torch.uint8))
    torch.testing.assert_close(mirrored[0], plain[0].flip(2 if options else 3), atol=2e-3, rtol=0)
    assert torch.equal(mirrored[1], plain[1])
    with pytest.raises(TypeError, match="must return a uint8"):
        batches(transform=lambda x: x / 255)


def test_a_random_transform_repeats_and_leaves_the_generators_alone(photos):
    def transform(x):
        return v2.RandomRotation(40)(x) // random.randint(1, 2) + np.random.randint(9)

    data, before = (
        from_folder(photos, size=16, batch_size=8, transform=transform),
        torch.get_rng_state(),
    )
    whole = [batch.x for batch in data.train.batches(1)]
    assert torch.equal(torch.get_rng_state(), before) and data.origin is None
    torch.rand(1), random.random(), np.random.rand()
    assert torch.equal(next(data.train.batches(1, start=3)).x, whole[3])
    assert itk.MultiScaleImageFolder(photos, transform=torch.zeros_like, **RAW)[0][0].max() == 0


@pytest.mark.parametrize("backend", ["dali", "torch"])
def test_working_in_runs_and_strips_changes_no_pixel(photos, backend, monkeypatch):
    data = from_folder(photos, size=16, cache=False, backend=backend, erase=0.5)
    whole = next(data.train.batches())
    monkeypatch.setattr(rendering, "PIXELS_AT_ONCE", 4000)
    for module in (reading, resizing):
        monkeypatch.setattr(module, "STRIP_PIXELS", 200)
    parts = next(data.train.batches())
    assert torch.equal(parts.x, whole.x) and torch.equal(parts.y, whole.y)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_a_batch_of_large_photos_is_never_in_memory_at_once(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (8000, 6000), "teal").save(tmp_path / "a/0.jpg")
    for i in range(1, 10):
        (tmp_path / f"a/{i}.jpg").hardlink_to(tmp_path / "a/0.jpg")
    script = """
import re, sys, imgtoolkit as itk
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
before = peak() if itk.ImageData else 0
for backend in ("dali", "torch"):
    options = {"valid_fraction": 0, "cache": False, "threads": 8, "device": "cpu"}
    list(itk.ImageData.from_folder(sys.argv[1], backend=backend, **options).train)
print(peak() - before)
"""
    assert int(python("-W", "ignore", "-c", script, tmp_path).split()[-1]) < 800


def test_crop_pct_sizes_the_centre_crop_of_validation_and_exports(photos):
    def batch(**options):
        data = itk.ImageData.from_folder(photos, size=16, cache=False, **options)
        return data.valid, next(iter(data.valid))[0]

    loader, x = batch(crop_pct=0.5)
    assert torch.equal(x, batch(resize_shorter=32)[1]) and not torch.equal(x, batch()[1])
    again = loader_from_description(loader.paths, describe_preprocessing(loader), 64, loader.device)
    assert torch.equal(next(iter(again))[0], x)

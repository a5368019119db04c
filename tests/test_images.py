"""Every ordinary file reaches the batch as a person sees it, and every broken one is named."""

import struct
import warnings

import numpy as np
import pytest
import torch
from helpers import RAW, numbered_folder, numbers_in, save, tiny_cnn
from PIL import ExifTags, Image, ImageOps

import imgtoolkit as itk

CORNERS = np.array([[[250, 120, 10], [10, 160, 160]], [[130, 20, 170], [90, 90, 20]]], np.uint8)
GREYS = np.repeat(np.array([[[30], [90]], [[170], [240]]], np.uint8), 3, axis=2)


def picture(corners=CORNERS, size=(80, 48)):
    return Image.fromarray(corners).resize(size, Image.Resampling.NEAREST)


def turned(tag):
    """Stored pixels which Pillow's own `exif_transpose` turns into `picture()`, and their tag."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    for stored in [picture(), *map(picture().transpose, Image.Transpose)]:
        stored.info["exif"] = exif.tobytes()
        if ImageOps.exif_transpose(stored).tobytes() == picture().tobytes():
            return stored, exif
    raise AssertionError(tag)


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    """A folder, the corners that each good file shows, and the broken files."""
    root, seen = tmp_path_factory.mktemp("untidy"), {}
    (folder := root / "things").mkdir()

    def add(name, image, corners=CORNERS, **options):
        image.save(folder / name, **({} if ".tif" in name else {"quality": 97}) | options)
        seen[str(folder / name)] = corners

    grey = picture(GREYS).convert("L")
    for name in ["a.jpg", "B.JPEG", "a.png", "a.bmp", "a.gif", "ü 写真,'\".jpg"]:
        add(name, picture())
    add("a.tif", picture(), compression="tiff_lzw")
    add("a.webp", picture(), lossless=True)
    add("a.avif", picture(), quality=95)
    add("a.jfif", picture(), format="JPEG", progressive=True)
    add("png-inside.jpg", picture(), format="PNG")
    add("cmyk.jpg", picture().convert("CMYK"))
    add("palette.png", picture().quantize(4))
    add("grey.jpg", grey, GREYS)
    add("grey-alpha.png", grey.convert("LA"), GREYS)
    for name in ("deep.png", "deep.tiff"):
        add(name, Image.fromarray(np.asarray(grey, np.uint16) * 257), GREYS)
    add("bits.png", grey.point(lambda level: 255 * (level > 128)).convert("1"), 255 * (GREYS > 128))
    alpha = np.array([[[0], [255]], [[255], [255]]], np.uint8)
    add("clear.png", picture(np.dstack([CORNERS, alpha])), np.where(alpha, CORNERS, 255))
    for tag, suffix in [*((tag, "jpg") for tag in range(1, 9)), (6, "png"), (8, "webp")]:
        stored, exif = turned(tag)
        add(f"turn-{tag}.{suffix}", stored, exif=exif, quality=97)
    add("dot.png", picture(CORNERS[:1, :1], (1, 1)), CORNERS[:1, :1])
    add("ribbon.png", picture(CORNERS[:1, :1], (5000, 4)), CORNERS[:1, :1])
    (folder / "link.jpg").symlink_to("a.jpg")
    seen[str(folder / "link.jpg")] = CORNERS

    whole = (folder / "a.jpg").read_bytes()
    header = whole.index(b"\xff\xc0") + 5
    broken = {
        "empty.png": b"",
        "page.jpg": b"<html>Forbidden</html>",
        "cut.jpg": whole[:-60],
        "cut.png": (folder / "a.png").read_bytes()[:70],
        "vast.jpg": whole[:header] + struct.pack(">HH", 50_000, 50_000) + whole[header + 4 :],
    }
    for name, content in (broken | {"._a.jpg": b"fork", "Thumbs.db": b"x"}).items():
        (folder / name).write_bytes(content)
    (folder / "gone.jpg").symlink_to("nowhere.jpg")
    for junk in ("__MACOSX/things/a.jpg", "things/.ipynb_checkpoints/a.jpg"):
        save(root / junk)
    return root, seen, {str(folder / name) for name in [*broken, "gone.jpg"]}


@pytest.mark.parametrize("cache", [False, "auto"])
@pytest.mark.parametrize("backend", ["dali", "torch"])
def test_every_picture_arrives_as_seen(untidy, backend, cache):
    root, seen, broken = untidy
    plain = {"size": 16, "area": (1, 1), "flip": False, "valid_fraction": 0, **RAW}
    with pytest.warns(UserWarning, match="Skipped 6 of") as caught:
        data = itk.ImageData.from_folder(root, backend=backend, cache=cache, batch_size=5, **plain)
    assert len(caught) == 1 and data.classes == ["things"]
    assert set(data.skipped["path"]) == broken and set(data.frame["path"]) == set(seen)
    for epoch in range(2):
        count = 0
        for batch in data.train.batches(epoch):
            for x, path in zip(batch.x, data.frame["path"][batch.rows], strict=True):
                corners = 255 * x[:, 3::9, 3::9].permute(1, 2, 0).cpu().numpy()
                assert np.abs(corners - seen[path]).max() < 12, path
                count += 1
        assert count == len(seen)


def test_read_image_and_raising_by_name(untidy):
    root, _, broken = untidy
    assert np.array_equal(itk.read_image(root / "things/turn-6.png"), picture())
    for path in broken:
        with pytest.raises(itk.BadImageError, match=path):
            itk.read_image(path)
    with pytest.raises(itk.BadImageError, match="header claims"):
        itk.read_image(root / "things/vast.jpg")
    with pytest.raises(itk.BadImageError, match=r"cut\.jpg"):
        itk.ImageData.from_folder(root, on_bad_file="raise")


@pytest.mark.parametrize("cache", [False, "auto"])
@pytest.mark.parametrize("backend", ["dali", "torch"])
def test_a_file_that_goes_bad_costs_only_itself(tmp_path, backend, cache):
    numbered_folder(tmp_path, 9, 3)
    data = itk.ImageData.from_folder(
        tmp_path, size=8, batch_size=4, backend=backend, cache=cache, **RAW
    )
    (tmp_path / "train/1/004.png").write_text("spoilt")
    (tmp_path / "train/2/005.png").unlink()
    with pytest.warns(UserWarning, match=r"00[45]\.png"):
        batches = list(data.train)
    assert sorted(n for x, _ in batches for n in numbers_in(x)) == [0, 1, 2, 3, 6, 7, 8]
    assert all([n % 3 for n in numbers_in(x)] == y.tolist() for x, y in batches)
    assert len(data.skipped) == 2
    history = itk.Learner(tiny_cnn(), data, progress=False).fit(1)
    assert torch.tensor(history.frame["train_loss"][0]).isfinite()


def test_a_rank_whose_whole_batch_went_bad_keeps_step(tmp_path):
    numbered_folder(tmp_path, 6, 3)
    ranks = [
        itk.ImageData.from_folder(tmp_path, size=8, batch_size=1, shard_id=rank, num_shards=2)
        for rank in range(2)
    ]
    (tmp_path / "train/1/004.png").unlink()
    with warnings.catch_warnings(action="ignore"):
        assert [len(list(data.train)) for data in ranks] == [3, 3]

"""The decode-once cache and the memory of checked files."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import RAW, noisy_folder, numbered_folder, numbers_in, save

import imgtoolkit as itk
from imgtoolkit.data.images import checks, store


def opened(root, folder, **options):
    return itk.ImageData.from_folder(root, **{"size": 12, "cache": folder, **RAW} | options)


def pixels(data, epoch=0):
    return torch.cat(
        [batch.x for part in (data.train, data.valid) for batch in part.batches(epoch)]
    )


def test_a_second_open_decodes_nothing_and_crops_stay_fresh(photos, tmp_path, monkeypatch):
    first = pixels(opened(photos, tmp_path))
    monkeypatch.delattr(store, "read_resized")
    monkeypatch.delattr(checks, "inspect_image")
    data = opened(photos, tmp_path)
    assert torch.equal(pixels(data), first)
    fingerprints = [{x.sum().item() for x in pixels(data, epoch)[:33]} for epoch in (0, 1)]
    assert len(fingerprints[0] & fingerprints[1]) < 3


def test_a_replaced_file_is_noticed_even_with_its_old_date(tmp_path):
    root = numbered_folder(tmp_path / "data", 3, 1)
    assert numbers_in(pixels(opened(root, tmp_path / "cache")))[-1] == 3
    before = (file := root / "val/0/003.png").stat()
    os.utime(save(file, (99, 0, 0)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert numbers_in(pixels(opened(root, tmp_path / "cache")))[-1] == 99


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:99] + b"x" * 99 + b[198:], lambda b: b""]
)
def test_damaged_cache_files_are_rebuilt(photos, tmp_path, damage):
    expected = pixels(opened(photos, tmp_path))
    for file in tmp_path.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert torch.equal(pixels(opened(photos, tmp_path)), expected)


def test_two_processes_check_each_file_once_then_fill_it_at_once_and_one_is_killed(tmp_path):
    root = noisy_folder(tmp_path / "data", per_class=60)
    script = """
import os, sys, time, imgtoolkit as itk
from imgtoolkit.data.images import checks
real, calls, open_data = checks.inspect_image, [], itk.ImageData.from_folder
checks.inspect_image = lambda path: calls.append(time.sleep(0.005)) or real(path)
print(flush=True), input()
data = open_data(sys.argv[1], cache=sys.argv[2], size=12, batch_size=2)
print(len(data.frame), len(calls), flush=True), input()
for step, _ in enumerate(data.train):
    if step == int(sys.argv[3]):
        os.kill(os.getpid(), 9)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, root, tmp_path / "shared", step], **pipes)
        for step in ("20", "-1")
    ]
    for _ in ("open", "fill"):  # both start each at the same moment
        said = [process.stdout.readline().split() for process in processes]
        for process in processes:
            os.write(process.stdin.fileno(), b"\n")
    files = b"%d" % len([*root.glob("*/*")])
    assert sorted(said) == [[files, b"0"], [files, files]]
    assert [process.wait(120) for process in processes] == [-9, 0]
    shared, own = (pixels(opened(root, tmp_path / name)) for name in ("shared", "own"))
    assert torch.equal(shared, own)


def test_past_the_cap_or_without_a_folder_it_streams(photos, tmp_path):
    streamed = pixels(opened(photos, False))
    (tmp_path / "file").write_text("in the way")
    for data in (opened(photos, tmp_path, cache_gb=1e-6), opened(photos, tmp_path / "file/below")):
        assert torch.equal(pixels(data), streamed) and "decoded anew" in " ".join(data.warnings)
    assert not list(tmp_path.glob("pixels*"))


def test_old_data_sets_make_way_but_other_files_stay(photos, tmp_path):
    (foreign := tmp_path / "pixels-of-mine.bin").write_bytes(bytes(100_000))
    for size in (10, 11, 12):
        opened(photos, tmp_path, size=size, cache_gb=90e-6)
        assert 0 < sum(file.stat().st_size for file in tmp_path.glob("pixels-v2-*.bin")) <= 90_000
    assert foreign.stat().st_size == 100_000


def decodings(monkeypatch, module, name):
    """The list of the paths that this function is called with from now on."""
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda path, *rest: calls.append(path) or real(path, *rest))
    return calls


def test_adding_an_image_checks_and_decodes_only_that_one(tmp_path, monkeypatch):
    root = noisy_folder(tmp_path / "data")
    pixels(opened(root, tmp_path / "cache"))
    new = [str(save(root / "blue/00-new.png"))]
    (root / "green/3.jpg").unlink()
    checked = decodings(monkeypatch, checks, "inspect_image")
    decoded = decodings(monkeypatch, store, "read_resized")
    grown = pixels(opened(root, tmp_path / "cache"))
    assert checked == decoded == new
    assert torch.equal(grown, pixels(opened(root, tmp_path / "other")))


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cache_cut_short_during_a_run_is_decoded_again(photos, tmp_path, share):
    data = opened(photos, tmp_path)
    expected, (file,) = pixels(data), tmp_path.glob("pixels*.bin")
    size = file.stat().st_size
    os.truncate(file, int(share * size))
    assert torch.equal(pixels(data), expected)
    os.truncate(file, int(share * size))
    os.truncate(file, size)  # holes, as when another process writes past the cut
    assert torch.equal(pixels(data), expected)


def test_a_disk_that_fills_costs_only_time(photos, tmp_path):
    resource = pytest.importorskip("resource")
    expected, data = pixels(opened(photos, tmp_path / "roomy")), opened(photos, tmp_path / "full")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        found = [pixels(data), pixels(data)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(torch.equal(x, expected) for x in found)
    assert not data.train.store.cache.holds(data.train.indices)

"""Epochs are exact, by sample identity, for every loader and sampler."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from data_helpers import heard
from helpers import RAW, numbered_folder, numbers_in
from hypothesis import given, settings
from hypothesis import strategies as st
from nvidia.dali import fn, types
from PIL import Image
from torch.utils.data import DataLoader

import imgtoolkit as itk


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return numbered_folder(tmp_path_factory.mktemp("numbered"), 43, 23)


def numbers(batches):
    return [n for x, _ in batches for n in numbers_in(x)]


@settings(max_examples=25)
@given(
    n=st.integers(1, 23),
    batch_size=st.integers(1, 12),
    world=st.integers(1, 4),
    backend=st.sampled_from(["dali", "torch"]),
    cache=st.booleans(),
)
def test_each_sample_comes_once_over_all_ranks(root, n, batch_size, world, backend, cache):
    frame = itk.ImageData.from_folder(root).frame.groupby("split").head(n)
    order = {
        split: [int(path[-7:-4]) for path in part["path"]] for split, part in frame.groupby("split")
    }
    options = {"size": 8, "batch_size": batch_size, "backend": backend, "cache": cache, **RAW}
    ranks = [
        itk.ImageData.from_dataframe(frame, shard_id=rank, num_shards=world, **options)
        for rank in range(world)
    ]
    train, valid = [list(data.train) for data in ranks], [list(data.valid) for data in ranks]
    assert [n for share in valid for n in numbers(share)] == order["valid"]
    assert [len(share) for share in valid] == [len(data.valid) for data in ranks]
    assert {len(share) for share in train} == {len(ranks[0].train)}
    seen = Counter(n for share in train for n in numbers(share))
    assert set(seen) == set(order["train"]) and seen.total() == n + -n % world
    for x, y in train[0] + valid[0]:
        assert [ranks[0].classes[i] for i in y] == [str(n % 3) for n in numbers_in(x)]


def user_graph(root):
    def graph():
        files, labels = fn.readers.file(
            file_root=root / "train", random_shuffle=True, name="Reader"
        )
        images = fn.decoders.image(files)
        return fn.crop_mirror_normalize(images, std=255.0, dtype=types.FLOAT), labels

    return graph


LOADERS = {
    "dali": lambda root: itk.ImageData.from_folder(root, size=8, batch_size=6, **RAW).train,
    "torch": lambda root: (
        itk.ImageData.from_folder(root, size=8, batch_size=6, backend="torch", **RAW).train
    ),
    "graph": lambda root: itk.DALIDataLoader(user_graph(root), 6, seed=3),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_reshuffling_breaks_generators_and_buffers(root, kind):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, loader = generators(), LOADERS[kind](root)
    peeked, _ = next(iter(loader))
    kept = peeked.clone()
    epochs = [list(loader) for _ in range(3)]
    orders = [numbers(epoch) for epoch in epochs]
    assert all(sorted(order) == list(range(43)) for order in orders)
    assert all(len(epoch) == len(loader) == 8 for epoch in epochs)
    assert abs(np.corrcoef(np.argsort(orders[0]), np.argsort(orders[1]))[0, 1]) < 0.5
    assert epochs[0][-1][0].shape[:2] == (1, 3) and epochs[0][-1][1].shape == (1,)
    assert epochs[0][0][1].dtype == torch.int64
    assert torch.equal(peeked, kept) and torch.equal(epochs[0][0][0], kept)
    for step, _ in enumerate(loader):
        if step == 3:
            break
    assert sorted(numbers(loader)) == list(range(43))
    (other := LOADERS[kind](root)).set_epoch(2)
    assert numbers(other) == orders[2] and generators() == before


def test_a_users_graph_is_sharded_and_can_drop_the_last_batch(root, monkeypatch):
    assert len(numbers(itk.DALIDataLoader(user_graph(root), 6, drop_last=True))) == 42
    assert sorted(numbers(itk.DALIDataLoader(user_graph(root), 6, seed=-1))) == list(range(43))
    shares = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "3")
        train = itk.DALIDataLoader(user_graph(root), 4)
        valid = itk.DALIDataLoader(itk.imagenet_valid_graph(root, 8, 2), 4)
        shares.append((numbers(train), [label for _, y in valid for label in y.tolist()]))
    assert [len(train) for train, _ in shares] == [15, 15, 15]
    assert {n for train, _ in shares for n in train} == set(range(43))
    assert [y for _, valid in shares for y in valid] == sorted(n % 3 for n in range(43, 66))


def test_imagenet_graphs_chain_and_map(photos):
    plain, flipped = (
        itk.DALIDataLoader(itk.imagenet_valid_graph(photos, 16, 4, mirror=m), 64) for m in (0, 1)
    )
    both = itk.Chain(plain, itk.Map(lambda batch: (batch[0].flip(3), batch[1]), flipped))
    (x, y), (again, same) = both
    assert len(both) == 2 and torch.equal(x, again) and torch.equal(y, same)
    train = itk.DALIDataLoader(itk.imagenet_train_graph(photos, 16, (0.75, 1.33), (0.1, 1)), 64)
    ((x, y),) = train
    assert torch.equal((x.mean((2, 3)) - x.mean((0, 2, 3))).argmax(1), 2 - y), "blue, green, red"
    with pytest.raises(ValueError, match="named 'Reader'"):
        itk.DALIDataLoader(lambda: fn.readers.file(file_root=photos), 4)


@given(
    n=st.integers(1, 300),
    batch_size=st.integers(1, 20),
    world=st.integers(1, 4),
    scales=st.integers(1, 6),
    epoch=st.integers(0, 5),
)
def test_the_multi_scale_sampler(n, batch_size, world, scales, epoch):
    options = {"min_size": 50, "max_size": (200, 300), "n_scales": scales, "world_size": world}
    ranks = [itk.MultiScaleSampler(n, 96, batch_size, rank=r, **options) for r in range(world)]
    length, shares = len(ranks[0]), []
    for sampler in ranks:
        sampler.set_epoch(epoch)
        shares.append(list(sampler))
    sizes = [[{item[:2] for item in batch} for batch in share] for share in shares]
    assert all(own == sizes[0] for own in sizes) and len(shares[0]) == length
    for batch in shares[0]:
        ((height, width),) = {item[:2] for item in batch}
        full = max(1, batch_size * 96 * 96 // (height * width))
        assert height % 32 == width % 32 == 0
        assert len(batch) == full or (batch is shares[0][-1] and len(batch) < full)
    seen = Counter(item[2] for share in shares for batch in share for item in batch)
    assert set(seen) == set(range(n)) and seen.total() == n + -n % world


@given(st.integers(1, 5000))
def test_make_divisible(value):
    result = itk.make_divisible(value, 32)
    assert result % 32 == 0 and 0.9 * value <= result < value + 32


@pytest.mark.parametrize("way", ["dali", "torch", "DataLoader"])
def test_multi_scale_batches(root, way):
    if way == "DataLoader":
        sampler = itk.MultiScaleSampler(43, 64, 4, min_size=32, max_size=96, n_scales=3)
        loader = DataLoader(itk.MultiScaleImageFolder(root, **RAW), batch_sampler=sampler)
    else:
        scales = itk.MultiScale(32, 96, 3)
        data = itk.ImageData.from_folder(
            root, size=64, batch_size=4, backend=way, multi_scale=scales, **RAW
        )
        loader = data.train
        assert {x.shape[2:] for x, _ in data.valid} == {(64, 64)}
    batches = list(loader)
    assert sorted(numbers(batches)) == list(range(43))
    assert {(len(x), x.shape[2]) for x, _ in batches[:-1]} == {(16, 32), (4, 64), (1, 96)}


def test_progressive_sizes_follow_progress(root):
    data = itk.ImageData.from_folder(root, size=24, batch_size=22, progressive=[8, 12, 16, 24])
    with pytest.warns(UserWarning, match="set_epoch"):
        list(replace(data.train))
    data.train.set_epoch(0, epochs=2)
    assert [x.shape[2] for _ in range(2) for x, _ in data.train] == [8, 12, 16, 24]


@pytest.mark.filterwarnings("error:Progressive")
def test_a_single_training_size_needs_no_length(root):
    data = itk.ImageData.from_folder(root, size=24, batch_size=22, progressive=[16])
    assert {x.shape[2] for _ in range(2) for x, _ in data.train} == {16}
    assert {batch.x.shape[2] for batch in data.train.batches(3)} == {16}
    assert {x.shape[2] for x, _ in data.valid} == {24}


@given(n=st.integers(1, 40), share=st.floats(0, 1), saved_at=st.integers(0, 9))
def test_chunks_lose_nothing_repeat_nothing_and_resume(n, share, saved_at):
    size = max(1, round(share * n))
    sampler, resumed = (itk.ChunkedRandomSampler(range(n), size) for _ in range(2))
    counts = Counter(dict.fromkeys(range(n), 0))
    for turn in range(10):
        if turn == saved_at:
            resumed.load_state_dict(sampler.state_dict())
        chunk = list(sampler)
        counts.update(chunk)
        assert len(set(chunk)) == len(chunk) == len(sampler) == size
        assert max(counts.values()) - min(counts.values()) <= 1
        assert turn < saved_at or list(resumed) == chunk


def test_synthetic_batches():
    loader = itk.synthetic_loader(4, (3, 8, 8), 5)
    assert [(x.shape, y.shape) for x, y in loader] == [((4, 3, 8, 8), (4,))] * len(loader)
    assert len(loader) == 5


@pytest.mark.parametrize("backend", ["dali", "torch"])
def test_alternating_flips_mirror_each_image_in_every_second_epoch(tmp_path, backend):
    (tmp_path / "a").mkdir()
    for number in range(30):  # the number on the left, black on the right
        pixels = np.zeros((8, 8, 3), np.uint8)
        pixels[:, :4] = 8 * (number + 1)
        Image.fromarray(pixels).save(tmp_path / f"a/{number}.png")
    options = RAW | {"size": 8, "area": (1, 1), "resize_mode": "squash", "flip": "alternate"}
    data, _ = heard(itk.ImageData.from_folder, tmp_path, backend=backend, batch_size=6, **options)

    def mirrored(epoch):
        data.train.set_epoch(epoch)
        images = torch.cat([x.clone() for x, _ in data.train])[:, 0, 0]
        return {round(row.max().item() * 255 / 8): bool(row[-1] > row[0]) for row in images}

    first, second, third = map(mirrored, range(3))
    assert first == third == {number: not side for number, side in second.items()}
    assert len(first) == 24 and 4 < sum(first.values()) < 20

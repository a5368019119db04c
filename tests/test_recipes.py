"""The fast recipe on data that it was not tuned on, and the parts that it is made of."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import imgtoolkit as itk
from imgtoolkit.engine.selective import Sample, sample_weights
from imgtoolkit.experiments import recipes

QUIET = {"progress": False}


class StopAtStep2(itk.Callback):
    def after_step(self, learn):
        if len(learn.history.steps) == 2:
            learn.stop()


def recipe(photos, size=12, **options):
    data_options = {"size": size, "batch_size": 8}
    return itk.fast_recipe(photos, **{"epochs": 2, "data_options": data_options} | QUIET | options)


@pytest.mark.parametrize(("sizes", "ratio"), [(None, 1), ([8, 16], 4), ([16, 8], 1 / 4)])
def test_the_time_left_allows_for_the_sizes_to_come(photos, sizes, ratio):
    data_options = {"size": 16, "batch_size": 8, "progressive": sizes}
    learn = recipe(photos, data_options=data_options).learn
    learn.fit(2)
    learn.speed.began -= 1000
    assert learn.speed.seconds_left(0.5) == pytest.approx(ratio * learn.speed.elapsed, rel=0.01)
    assert learn.speed.seconds_left(1) == 0


def test_a_stopped_run_resumes(photos, tmp_path):
    (whole := recipe(photos)).fit()
    assert len(recipe(photos, run_dir=tmp_path, callbacks=[StopAtStep2()]).fit().steps) == 2
    (resumed := recipe(photos, run_dir=tmp_path)).fit(resume=True)
    found, expected = resumed.learn.model.state_dict(), whole.learn.model.state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "epochs"), [(1, 1), (3, 1), (8, 1), ((9, 40), 1), (49, 1), (16, 20), (49, 20)]
)
def test_any_size_trains(photos, size, epochs):
    made = recipe(photos, size, epochs=epochs)
    assert np.isfinite(made.learn.fit(1, made.schedule).steps["loss"]).all()


@pytest.mark.parametrize(("size", "epochs"), [(12, 2), (49, 20)])
def test_its_network_exports_and_reopens_without_code(photos, tmp_path, size, epochs):
    made = recipe(photos, size, epochs=epochs, run_dir=tmp_path / "run")
    made.learn.fit(2, made.schedule)
    images = made.learn.example(None)
    expected = made.learn.model.eval()(images)
    exported = itk.load_classifier(made.learn.export(tmp_path / "model.safetensors"))
    reopened = itk.Run.open(tmp_path / "run").learner().model
    for model in (exported.model, reopened, torch.jit.script(reopened)):
        torch.testing.assert_close(model.eval()(images), expected)
    assert "frozen_random" not in set(made.learn.check().frame["kind"])


def test_a_stem_whitened_from_noise_is_not_taken_for_an_untrained_layer():
    torch.manual_seed(0)
    images = torch.randn(8, 3, 16, 16)
    model = nn.Sequential(itk.PatchWhitening(images), nn.Flatten(), nn.Linear(12 * 15**2, 2))
    learn = itk.Learner(model, ([(images, torch.arange(8) % 2)], None), **QUIET)
    assert "frozen_random" not in set(learn.check().frame["kind"])


def test_it_learns_100_classes(tmp_path):
    """Ten hues times ten directions and spacings of stripes, in noise."""
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:16, :16]
    for label in range(100):
        hue, pattern = divmod(label, 10)
        colour = np.cos(2 * np.pi * (hue / 10 + np.arange(3) / 3))
        wave = (rows, columns)[pattern % 2] * 2 * np.pi / (2.5, 3.3, 4.5, 7, 14)[pattern // 2]
        (tmp_path / str(label)).mkdir()
        for i in range(15):
            stripes = np.sin(wave + rng.uniform(0, 7))[..., None]
            pixels = 128 + 40 * colour + 40 * stripes + rng.normal(0, 15, (16, 16, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(tmp_path / f"{label}/{i}.png")
    made = itk.fast_recipe(tmp_path, epochs=5, **QUIET)
    assert made.learn.model.fc.in_features == 256
    assert made.fit().frame["accuracy"].iloc[-1] > 0.8


def test_whitened_patches_are_uncorrelated_and_equally_strong():
    noise = torch.randn(32, 3, 13, 13, generator=torch.Generator().manual_seed(0))
    images = nn.functional.avg_pool2d(noise + noise.mean(1, keepdim=True), 2, stride=1)
    values = itk.PatchWhitening(images, eps=0)(images).movedim(1, -1).flatten(0, 2)
    torch.testing.assert_close(values.T @ values / len(values), torch.eye(12), atol=1e-3, rtol=0)


def test_grey_images_start_with_sound_gradients():
    learn = recipe(itk.sample_data().root, 14).learn
    assert "exploding" not in set(learn.check().frame["kind"])


def test_identity_init_passes_its_input_on():
    model = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1, bias=False))
    images = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(itk.identity_init(model, scale=0.5)(images)[:, :4], images / 2)


def selective(**options):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, groups=2)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 9, 10))
    data = itk.sample_data(size=12, batch_size=128, device="cpu")
    defaults = {"selective_backprop": True, "optimizer": "adamw", "seed": 0}
    return itk.Learner(model, data, **defaults | QUIET | options)


def images_sent_back(learn):
    with torch.profiler.profile(record_shapes=True) as profile:
        learn.fit(1, 1e-3, until=(0, 2))
    backward = [x for x in profile.events() if x.name == "aten::convolution_backward"]
    return backward[-1].input_shapes[0][0]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_selective_backprop_learns_as_much_from_a_part_of_each_batch(precision):
    some, every = (selective(precision=precision, selective_backprop=x) for x in (True, False))
    losses = [learn.fit(3, itk.one_cycle(0.02)).frame["valid_loss"] for learn in (some, every)]
    assert losses[0].iloc[-1] == pytest.approx(losses[1].iloc[-1], rel=0.05)
    assert images_sent_back(some) <= 96 and images_sent_back(every) == 128


def test_a_selective_fit_resumes_from_its_record_and_watching_changes_nothing(tmp_path):
    (whole := selective(watch=True)).fit(2, 0.02)
    selective(run_dir=tmp_path).fit(2, 0.02, until=(1, 3))
    (later := itk.Run.open(tmp_path).learner(selective().model)).resume()
    torch.testing.assert_close(later.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_callbacks_loss_sends_every_image_back():
    class Penalty(itk.Callback):
        def after_loss(self, learn):
            learn.step.loss = learn.step.loss + 1e-4 * learn.step.outputs.square().mean()

    (learn := selective(callbacks=[Penalty()])).fit(1, 0.02)
    assert images_sent_back(learn) == 128


def test_many_thumbnails_get_larger_batches_unless_a_size_is_given(monkeypatch):
    monkeypatch.setattr(recipes, "_MANY_THUMBNAILS", 3000)
    root = itk.sample_data().root
    assert itk.fast_recipe(root).learn.data.batch_size == 256
    assert itk.fast_recipe(itk.sample_data(batch_size=50)).learn.data.batch_size == 50
    assert itk.fast_recipe(root, data_options={"batch_size": 50}).learn.data.batch_size == 50


@pytest.mark.parametrize("size", [12, 28, 32, 40, (32, 48), (32, 35)])
def test_the_network_for_many_thumbnails_trains_and_exports(photos, tmp_path, monkeypatch, size):
    few = itk.fast_recipe(photos, data_options={"size": size}).learn
    monkeypatch.setattr(recipes, "_MANY_THUMBNAILS", 1)
    made = itk.fast_recipe(photos, epochs=2, data_options={"size": size}, **QUIET)
    assert np.isfinite(made.fit().steps["loss"]).all()
    images, model = made.learn.example(None), made.learn.model
    assert model[:-3](images).shape == few.model[:-3](images).shape, "trimming loses no feature map"
    exported = itk.load_classifier(made.learn.export(tmp_path / "model.safetensors"))
    torch.testing.assert_close(exported.model.eval()(images), model(images))


@pytest.mark.parametrize("spread", [1, 100])
def test_a_samples_gradient_is_that_of_the_weighted_loss_where_maps_are_used_twice(spread):
    torch.manual_seed(0)
    conv, pool = nn.Conv2d(3, 4, 3, bias=False), nn.MaxPool2d(3, 2, 1)
    images, pull = torch.randn(32, 3, 9, 9, requires_grad=True), np.geomspace(1, spread, 32)

    def scores():
        maps = conv(images)
        return pool(maps).square().mean((2, 3)) + pool(maps).mean((2, 3)) + maps.sum((2, 3))

    with Sample(32) as sample:
        found = scores()
    sample.follow(found)
    ours, theirs = (
        torch.autograd.grad(x.sum(1) @ torch.from_numpy(weights).float(), [conv.weight, images])
        for x, weights in [(found, pull), (scores(), pull * sample_weights(pull))]
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2)
    assert (sample.rows is None) == (spread == 1)

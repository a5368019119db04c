"""The open step: hooks, logged values, averaging and mixing, against plain torch loops."""

import copy
import warnings
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import After, Logs, point_learner, points, same_weights, tiny_cnn
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import imgtoolkit as itk

PLAIN = {"optimizer": torch.optim.SGD, "precision": "fp32", "device": "cpu", "progress": False}


def linear(c_out=3):
    torch.manual_seed(0)
    return nn.Linear(8, c_out)


def gradient_norm(model):
    return nn.utils.get_total_norm([p.grad for p in model.parameters()])


class Reshapes(itk.Callback):
    def before_batch(self, learn):
        learn.step.inputs = [2 * learn.step.inputs[0]]
        learn.step.targets = 2 - learn.step.targets

    def after_loss(self, learn):
        learn.log("size", size := learn.step.outputs.square().mean())
        learn.step.loss = learn.step.loss + size

    def after_backward(self, learn):
        learn.log("norm", gradient_norm(learn.model))
        learn.model.bias.grad.zero_()


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_hooks_are_those_of_a_plain_loop(accumulate):
    plain, rows = linear(), []
    options = {"accumulate": accumulate, "grad_clip": 0.3, "callbacks": [Reshapes()]}
    learn = itk.Learner(linear(), (points(70), None), loss=F.cross_entropy, **options, **PLAIN)
    history, optimizer = learn.fit(1, 0.5), torch.optim.SGD(plain.parameters(), 0.5)
    for x, y in points(70, 16 * accumulate):
        optimizer.zero_grad()
        size = (outputs := plain(2 * x)).square().mean()
        (loss := F.cross_entropy(outputs, 2 - y) + size).backward()
        rows.append([loss.item(), size.item(), gradient_norm(plain).item()])
        plain.bias.grad.zero_()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
    expected = pd.DataFrame(rows, columns=["loss", "size", "norm"])
    torch.testing.assert_close(learn.model.state_dict(), plain.state_dict())
    pd.testing.assert_frame_equal(history.steps[list(expected)], expected, rtol=1e-5)
    assert history.frame["norm"][0] == pytest.approx(expected["norm"].mean())
    assert history.metrics == [] and not hasattr(learn, "step")


def test_gradients_are_unscaled_under_fp16():
    def norms(precision):
        options = PLAIN | {"precision": precision, "callbacks": [Reshapes()], "accumulate": 2}
        return itk.Learner(linear(), (points(), None), **options).fit(4, 1e-4).steps["norm"]

    half, full = norms("fp16"), norms("fp32")
    finite = half < torch.inf  # while the scale is being found, steps overflow and are skipped
    assert finite.sum() > 6 and half[finite].tolist() == pytest.approx(full[finite], rel=0.02)


def test_logged_values_reach_the_files_the_logger_and_the_plot(tmp_path):
    class Late(itk.Callback):
        def after_step(self, learn):
            if learn.position.step % 2:
                learn.log("=odd", learn.position.step)

        def after_epoch(self, learn):
            learn.log("checked", 7)

    learn = point_learner(callbacks=[Late()], run_dir=tmp_path, logger=(logger := Logs()))
    history = learn.fit(2)
    assert history.frame["=odd"].tolist() == [3, 9] and history.frame["checked"].tolist() == [7, 7]
    assert history.metrics == ["accuracy"] and "checked" not in history.steps
    assert [value for tag, value, _ in logger if tag == "step/=odd"] == [1, 3, 5, 7, 9, 11]
    assert ("epoch/checked", 7, 12) in logger and itk.Run.open(tmp_path).history == history
    saved = pd.read_csv(tmp_path / "steps.csv").rename(columns={"'=odd": "=odd"})
    pd.testing.assert_frame_equal(saved, history.steps)
    assert {"=odd", "checked"} <= {axes.get_ylabel() for axes in history.plot().axes}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("loss", 1, "own columns"),
        ("accuracy", 1, "own columns"),
        ("x", torch.ones(2), "one number"),
    ],
)
def test_a_value_that_cannot_be_logged_is_refused(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        point_learner().fit(1, callbacks=[After(1, lambda learn: learn.log(name, value))])


class Counts(itk.Callback):
    """Makes its state in `before_fit`, and uses it in the loss."""

    def before_fit(self, learn):
        self.steps = 0

    def after_loss(self, learn):
        self.steps += 1
        learn.log("noise", noise := torch.rand(()))
        learn.step.loss = learn.step.loss * (1 + noise / self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        assert hasattr(self, "steps")
        self.steps = state["steps"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_open_step_resumes_exactly(photos, tmp_path, precision):
    def learner(run_dir):
        data = itk.ImageData.from_folder(photos, size=8, batch_size=4, device="cpu")
        options = {"ema": 0.8, "mixup": 0.3, "cutmix": 1.0, "accumulate": 2, "balance": True}
        options |= {"precision": precision, "callbacks": [Counts()], "progress": False}
        return itk.Learner(tiny_cnn(), data, run_dir=run_dir, seed=0, **options)

    (whole := learner(None)).fit(3, 0.02)
    learner(tmp_path).fit(3, 0.02, until=(1, 4))
    (resumed := learner(tmp_path)).fit(3, 0.02, resume=True)
    assert same_weights(resumed.model, whole.model) and resumed.evaluate() == whole.evaluate()
    assert resumed.history.steps.equals(whole.history.steps)
    assert resumed.history.frame["noise"].equals(whole.history.frame["noise"])
    (again := learner(tmp_path)).fit(3, 0.02, resume=True)
    assert again.evaluate() == whole.evaluate() and again.callbacks[0].steps == 27


def test_a_sweep_uses_the_steps_callbacks_and_leaves_their_state():
    learn, plain = point_learner(callbacks=[counts := Counts()]), point_learner()
    quiet = {"steps": 20, "trials": False, "on_update": lambda _: None}
    assert learn.lr_find(**quiet).frame["loss"][0] > plain.lr_find(**quiet).frame["loss"][0]
    learn.fit(1)
    learn.lr_find(**quiet)
    assert counts.steps == 6 and len(learn.history.steps) == 6


def test_ema_is_torchs_and_is_validated_saved_and_exported(photos, tmp_path):
    data, model = itk.ImageData.from_folder(photos, size=8, batch_size=8, device="cpu"), tiny_cnn()

    def warmed(average, now, count):
        return average.lerp(now, 1 - min(0.7, (1 + int(count)) / (10 + int(count))))

    theirs = swa_utils.AveragedModel(
        model,
        avg_fn=lambda a, b, n: warmed(a, b, n) if a.is_floating_point() else b,
        use_buffers=True,
    )

    class Follow(itk.Callback):
        def after_step(self, learn):
            theirs.update_parameters(learn.model)

    options = {"seed": 0, "precision": "fp32", "progress": False}
    learn = itk.Learner(model, data, ema=0.7, run_dir=tmp_path, **options)
    plain = itk.Learner(tiny_cnn(), data, **options)
    for _ in range(2):
        history = learn.fit(1, 0.05, callbacks=[Follow()])
        plain.fit(1, 0.05)
    expected = itk.Learner(theirs.module, data, **options).predict()
    assert same_weights(model, plain.model), "training itself does not feel the average"
    torch.testing.assert_close(learn.predict().logits, expected.logits)
    assert history.frame["valid_loss"].iloc[-1] == pytest.approx(learn.evaluate()["loss"])
    exported = itk.load_classifier(learn.export(tmp_path / "model"), tiny_cnn(), device="cpu")
    torch.testing.assert_close(exported.model[0].weight, theirs.module[0].weight)
    assert same_weights(model, plain.model)

    learn.load("best_loss")
    assert learn.evaluate()["loss"] == pytest.approx(history.frame["valid_loss"].min())
    model.load_state_dict(tiny_cnn(seed=5).state_dict())
    assert learn.evaluate() == itk.Learner(tiny_cnn(seed=5), data, **options).evaluate()


@pytest.mark.parametrize("decorate", [contextmanager, lambda generator: generator])
def test_evaluating_wraps_validation_best_weights_and_predictions(tmp_path, decorate):
    class Zeroes(itk.Callback):
        @decorate
        def evaluating(self, learn):
            kept = copy.deepcopy(learn.model.state_dict())
            nn.init.zeros_(learn.model[4].weight)
            yield
            learn.model.load_state_dict(kept)

    learn = point_learner(callbacks=[Zeroes()], run_dir=tmp_path)
    learn.fit(1)
    assert learn.model[4].weight.any() and not learn.predict().logits.std(dim=0).any()
    assert not torch.load(tmp_path / "best_metric.pt")["model"]["4.weight"].any()


def test_cutmix_weighs_each_label_by_its_pixels():
    model, seen = nn.Sequential(nn.Flatten(), nn.Linear(99, 2)), []
    model.register_forward_hook(lambda _, x, out: seen.append((x[0], out.detach())))
    images = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 9, 11).contiguous()
    learn = itk.Learner(
        model, ([(images, torch.arange(2))], None), cutmix=1.0, label_smoothing=0, seed=0, **PLAIN
    )
    losses = learn.fit(8, 0.01).steps["loss"]
    for (mixed, outputs), loss in zip(seen[-8:], losses, strict=True):
        white = mixed.flatten(1).mean(1)
        soft = torch.stack([1 - white, white], dim=1)
        assert set(mixed.unique().tolist()) == {0, 1}
        assert loss == pytest.approx(F.cross_entropy(outputs, soft).item(), rel=1e-5)
    assert len({mixed[0].sum().item() for mixed, _ in seen[-8:]}) > 4 and not images[0].any()


def soft(batches):
    return [(x, 0.7 * F.one_hot(y, 3) + 0.3 * F.one_hot(y.roll(1), 3)) for x, y in batches]


def hot(batches):
    return [(x, F.one_hot(y, 3).float()) for x, y in batches]


@pytest.mark.parametrize(
    ("train", "valid", "options", "loss", "said"),
    [
        (soft(points()), points(), {}, "cross-entropy", False),
        (hot(points()), points(), {}, "cross-entropy", False),
        (soft(points()), None, {}, "cross-entropy", True),
        (hot(points())[:2] + soft(points()), hot(points()), {}, "cross-entropy", True),
        (hot(points()), hot(points()), {}, "BCE", True),
        (hot(points()), hot(points()), {"multi_label": False}, "cross-entropy", False),
        ([(x, (x[:, :3] > 0).float()) for x, _ in points()], None, {}, "BCE", False),
    ],
)
def test_targets_with_a_column_per_class(train, valid, options, loss, said):
    learn = itk.Learner(linear(), (train, valid), label_smoothing=0, **options, **PLAIN)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = learn.fit(1, 0.0)
    function = F.binary_cross_entropy_with_logits if loss == "BCE" else F.cross_entropy
    expected = [function(linear()(x), y).item() for x, y in train]
    assert history.steps["loss"].tolist() == pytest.approx(expected)
    assert [f"with {loss}" in str(warning.message) for warning in caught] == [True] * said
    assert valid is None or "accuracy" in history.metrics


def test_soft_targets_from_a_callback_or_a_map_use_cross_entropy(photos):
    class Softens(itk.Callback):
        def before_batch(self, learn):
            learn.step.targets = F.one_hot(learn.step.targets, 3).float()

    data = itk.ImageData.from_folder(photos, size=8, batch_size=11, device="cpu")
    mapped = (itk.Map(lambda batch: hot([batch])[0], data.train), None)
    for loaders, callbacks in [(data, [Softens()]), (mapped, [])]:
        learn = itk.Learner(tiny_cnn(), loaders, callbacks=callbacks, **PLAIN)
        assert learn.fit(1, 0.0).steps["loss"].mean() == pytest.approx(1.1, abs=0.15), "ln 3"


@pytest.mark.parametrize("accumulate", [1, 3])
def test_balance_counts_each_class_the_same(accumulate):
    x, y = torch.randn(48, 8), torch.tensor([0] * 40 + [1] * 6 + [2] * 2)
    batches = list(zip(x.chunk(accumulate), y.chunk(accumulate), strict=True))
    options = {"balance": True, "label_smoothing": 0, "accumulate": accumulate}
    history = itk.Learner(linear(), (batches, None), **options, **PLAIN).fit(1)
    each = [F.cross_entropy(linear()(x[y == k]), y[y == k]).item() for k in range(3)]
    assert history.steps["loss"][0] == pytest.approx(sum(each) / 3)


@pytest.mark.parametrize(
    "factory",
    [
        lambda opt: lr_scheduler.CosineAnnealingLR(opt, 6),
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=6),
        lambda opt: lr_scheduler.LinearLR(opt, 1, 0, total_iters=6),
    ],
)
def test_each_factory_starts_from_the_base_rates(factory):
    learn = point_learner(optimizer="sgd", lr_scales={"0": 0.1})
    before = learn.optimizer.state_dict()["param_groups"]
    learn.fit(1, factory)
    learn.fit_one_cycle(1, 0.01)
    steps = learn.fit(1, factory).steps[["lr", "momentum"]].to_numpy()
    assert (steps[:6] == steps[12:]).all() and steps[0, 0] > 0
    assert learn.optimizer.state_dict()["param_groups"] == before


def test_a_scheduler_that_starts_where_another_ended_is_refused():
    learn = point_learner()
    learn.fit(1, lr_scheduler.CosineAnnealingLR(learn.optimizer, 6))
    with pytest.raises(ValueError, match=r"near zero.*pass a function"):
        learn.fit(1, lr_scheduler.CosineAnnealingLR(learn.optimizer, 6))
    assert learn.fit(1, lambda opt: lr_scheduler.CosineAnnealingLR(opt, 6)).steps["lr"][6] == 1e-3
    assert learn.fit(1, lambda opt: lr_scheduler.ConstantLR(opt, 1e-5, 6)).steps["lr"][12] < 1e-7


def warm_cosine(warm, rest):
    def make(opt):
        parts = [
            lr_scheduler.LinearLR(opt, 0.1, total_iters=warm),
            lr_scheduler.CosineAnnealingLR(opt, rest),
        ]
        return lr_scheduler.SequentialLR(opt, parts, [warm])

    return make


@pytest.mark.parametrize(
    ("factory", "every", "said"),
    [
        (warm_cosine(4, 20), "step", False),
        (warm_cosine(1, 3), "epoch", False),
        (warm_cosine(4, 19), "step", True),
        (warm_cosine(4, 8), "epoch", True),
        (lambda opt: lr_scheduler.LambdaLR(opt, lambda i: 0.5**i), "epoch", True),
        (lambda opt: lr_scheduler.StepLR(opt, 1), "epoch", False),
    ],
)
def test_how_often_a_scheduler_is_stepped(factory, every, said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rates = point_learner().fit(4, factory).steps["lr"].tolist()
    optimizer = torch.optim.SGD(linear().parameters(), 1e-3)
    scheduler, expected = factory(optimizer), []
    for step in range(24):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if every == "step" or step % 6 == 5:
            scheduler.step()
    assert rates == expected
    assert [f"after each {every}" in str(warning.message) for warning in caught] == [True] * said


class TwoOutputs(nn.Linear):
    def __init__(self, pack):
        super().__init__(8, 3)
        self.pack = pack

    def forward(self, x):
        return self.pack(super().forward(x), x @ self.weight[0])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("pack", "unpack"), [(lambda *both: both, tuple), (lambda a, b: {"a": a, "b": b}, dict.values)]
)
def test_a_model_with_several_outputs(pack, unpack, precision):
    def loss(outputs, targets):
        logits, extra = unpack(outputs)
        assert logits.dtype == extra.dtype == torch.float32
        return F.cross_entropy(logits, targets) + 0.1 * extra.square().mean()

    options = PLAIN | {"precision": precision}
    learn = itk.Learner(model := TwoOutputs(pack), (points(), points(41)), loss=loss, **options)
    last, ((x, y),) = learn.fit(8, 0.5).frame.iloc[-1], points(41, 41)
    assert last["accuracy"] > 0.7 and learn.predict().logits.shape == (41, 3)
    assert last["valid_loss"] == pytest.approx(loss(model(x), y).item(), rel=0.02)


def test_a_loss_that_fails_in_eval_mode_fails_before_the_first_step():
    (model := TwoOutputs(None)).pack = lambda a, b: (a, b, b) if model.training else a
    learn = itk.Learner(model, (points(), points()), loss=lambda o, y: o[2].mean(), **PLAIN)
    with pytest.raises(IndexError):
        learn.fit(1)
    assert not learn.history.step_rows


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, targets):
        return F.cross_entropy(self.scale * logits, targets)


@pytest.mark.parametrize("optimizer", ["ranger", "sgd", "muon", torch.optim.Adam, "ready-made"])
def test_a_loss_with_parameters_is_trained_and_checkpointed(tmp_path, optimizer):
    def learner(run_dir):
        model = linear()
        chosen = torch.optim.Adam(model.parameters()) if optimizer == "ready-made" else optimizer
        options = PLAIN | {"optimizer": chosen, "run_dir": run_dir, "seed": 0}
        return itk.Learner(model, (points(), points(41)), loss=Tempered(), **options)

    (whole := learner(None)).lr_find(steps=20, trials=False, on_update=lambda _: None)
    assert whole.loss.scale == 1
    whole.fit(3, 0.1)
    learner(tmp_path).fit(3, 0.1, until=(1, 2))
    (resumed := learner(tmp_path)).fit(3, 0.1, resume=True)
    assert resumed.loss.scale == whole.loss.scale != 1
    (loaded := learner(tmp_path)).load("best_loss")
    assert loaded.evaluate()["loss"] == whole.history.frame["valid_loss"].min()


@pytest.mark.parametrize(
    ("name", "mode", "best"),
    [
        ("mae", None, 1),
        ("val_RMSE", None, 1),
        ("regret", "min", 1),
        ("mae", "max", 9),
        ("r2", None, 9),
    ],
)
def test_which_way_the_leading_metric_is_better(tmp_path, name, mode, best):
    values, stopping = (
        iter([5, float("nan"), 9, 1, 4, 4, 4, 4]),
        itk.EarlyStopping(name, patience=3),
    )
    options = {"metrics": {name: lambda *_: next(values)}, "metric_mode": mode}
    history = point_learner(run_dir=tmp_path, callbacks=[stopping], **options).fit(8)
    assert torch.load(tmp_path / "best_metric.pt")["scores"][name] == best
    assert len(history.frame) == (7 if best == 1 else 6)


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "bf16"},
        {"grad_clip": 0.01},
        {"mixup": 0.4},
        {"accumulate": 2},
        {"label_smoothing": 0.3},
        {"weight_decay": 0.5},
        {"optimizer": "sgd"},
        {"loss": F.multi_margin_loss},
        {"lr_scales": {"0": 0.1}},
        {"callbacks": [Counts()]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_set_later_takes_effect(option):
    given, later, never = point_learner(**option), point_learner(), point_learner()
    later.lr_find(steps=3, trials=False, on_update=lambda _: None)
    setattr(later, *next(iter(option.items())))
    for learn in (given, later, never):
        learn.fit(1, 0.05)
    assert same_weights(given.model, later.model) and not same_weights(given.model, never.model)


def test_a_refused_option_changes_nothing_and_new_data_is_used():
    learn = point_learner(loss=F.cross_entropy)
    for name, value in [("precision", "half"), ("ema", 2), ("balance", True), ("optimizer", "ada")]:
        with pytest.raises(ValueError, match=name):
            setattr(learn, name, value)
    learn.data = (points(32), None)
    assert learn.precision == "fp32" and list(learn.fit(1).steps["epoch"]) == [0.5, 1]


def test_the_engine_is_prepared_once_and_again_when_the_model_changes():
    learn, rehearsals = point_learner(), []
    learn.model.register_forward_hook(lambda m, x, _: rehearsals.extend([1] * (len(x[0]) == 2)))
    learn.lr_find(end=100, steps=40)
    learn.fit(1)
    learn.fit(1)
    assert len(rehearsals) == 2, "once in each mode"
    learn.model[0].requires_grad_(False)
    learn.fit(1)
    assert len(rehearsals) == 4


def test_a_models_own_train_method_is_respected():
    class FixedStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    model = FixedStatistics(nn.Linear(8, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    itk.Learner(model, (points(), None), **PLAIN).fit(1)
    assert [int(norm.num_batches_tracked) for norm in list(model)[1:]] == [0, 6]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_trains():
    model = torch.jit.script(point_learner().model)
    learn = itk.Learner(model, (points(), points(41)), progress=False, precision="fp32")
    assert learn.fit(3, 0.05).frame["accuracy"].iloc[-1] > 0.5


def test_a_long_average_on_a_short_fit_is_no_start_and_an_old_one_is_warm():
    plain, averaged = (point_learner((points(512), points(300)), ema=x) for x in (None, 0.9998))
    scores = [learn.fit(3, 0.03).frame["accuracy"].iloc[-1] for learn in (plain, averaged)]
    assert scores[1] > scores[0] - 0.05 > 0.7
    state = (average := averaged._setup.average).state_dict()
    assert state.pop("(steps)") == 95
    average.load_state_dict(state)
    averaged.fit(1, 0.03)
    torch.testing.assert_close(average.state_dict(), state, atol=0.005, rtol=0)


def test_a_stride_over_one_pixel_gets_its_true_gradient_in_bf16():
    class Corners(itk.Callback):
        def after_backward(self, learn):
            assert not learn.model[0].weight.grad[:, :, ::2].any()

    batches = [(torch.randn(8, 8, 1, 1), torch.arange(8))] * 30
    model = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.Flatten())
    learn = itk.Learner(model, (batches, None), precision="bf16", progress=False)
    learn.fit(1, callbacks=[Corners()])
    assert not model[0]._forward_pre_hooks

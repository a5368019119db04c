"""XResNet, Mish and the reference recipe, against fastai and torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import TESTS, python
from torch import nn

import imgtoolkit as itk


@pytest.fixture(scope="module")
def fastai(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fastai")
    python(TESTS / "programs/ask_fastai.py", "answers.pt", cwd=folder)
    return torch.load(folder / "answers.pt")


@pytest.mark.parametrize(
    ("name", "options"), [("xresnet18", {"sa": True, "act_cls": itk.Mish}), ("xresnet50", {})]
)
def test_fastais_weights_give_fastais_outputs(fastai, name, options):
    model, answer = getattr(itk, name)(c_out=7, **options), fastai[name]
    model.load_state_dict(dict(zip(model.state_dict(), answer["state"].values(), strict=True)))
    for mode in ("eval", "train"):
        outputs = model.train(mode == "train")(answer["x"])
        torch.testing.assert_close(outputs, answer[mode], atol=1e-4, rtol=1e-4)


def test_the_recipe_takes_fastais_steps(fastai):
    answer, model = fastai["fit"], nn.Linear(4, 2)
    model.load_state_dict(answer["start"])
    batches = [(x, x[:, :2].argmax(1)) for x in answer["x"].split(4)]
    learn = itk.Learner(model, (batches, batches), precision="fp32", progress=False, device="cpu")
    history = learn.fit_flat_cos(3, 0.05, pct_start=0.72)
    assert history.steps["lr"].tolist() == pytest.approx(answer["lrs"], rel=1e-4)
    torch.testing.assert_close(model.weight, answer["end"]["weight"], atol=2e-3, rtol=0)
    assert (model.weight - answer["start"]["weight"]).abs().max() > 0.05


def test_widths_attention_and_initialisation():
    model = itk.XResNet(4, [1, 2, 1, 1, 1], c_in=1, c_out=5, sa=True, sym=True, act_cls=nn.GELU)
    assert isinstance(model, nn.Sequential) and model(torch.randn(2, 1, 33, 17)).shape == (2, 5)
    assert [layer.conv.out_channels for layer in model.stem] == [16, 32, 64]
    norms = [stage[-1].convs[2].bn for stage in model[2:7]]
    assert [norm.num_features for norm in norms] == [256, 512, 1024, 2048, 1024]
    assert not any(norm.weight.any() for norm in norms)
    assert [n for n, _ in model.named_modules() if n.endswith(".sa")] == ["stage2.1.convs.sa"]
    assert not any(isinstance(layer, nn.ReLU) for layer in model.modules())
    weight = model.stage3[0].convs[1].conv.weight
    assert weight.std().item() == pytest.approx((2 / weight[0].numel()) ** 0.5, rel=0.02)


def whole_range(dtype):
    if dtype == torch.float32:
        bits = torch.arange(-(2**31), 2**31, 9973).int()
        x = torch.cat([bits.view(dtype), torch.linspace(-110, 110, 100_001)])
    else:
        x = torch.arange(1 << 16).short().view(dtype).repeat(5)
    return x[x.isfinite()]


@pytest.mark.parametrize("piece", [1000, 10**7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_mish_over_the_whole_range(dtype, piece):
    x = whole_range(dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    y, expected = torch.cat([itk.Mish()(part) for part in x.split(piece)]), F.mish(exact)
    for result in (y, expected):
        result.backward(torch.ones_like(result))
    info = torch.finfo(dtype)
    slack = max(4 * info.eps, 2e-6)  # small tensors take torch's kernel, whose slope is 1e-6 off
    assert x.grad.isfinite().all() and y.dtype == dtype
    torch.testing.assert_close(y.double(), expected, rtol=4 * info.eps, atol=200 * info.tiny)
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=4 * info.eps, atol=slack)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mish_keeps_only_its_input_in_any_layout(dtype):
    base = torch.randn(8, 16, 48, 48, dtype=dtype)
    for x in (base, base.contiguous(memory_format=torch.channels_last), base[1:, ::2]):
        x, saved = x.detach().requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            y = itk.Mish()(x)
        assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]
        weights = torch.randn(x.shape, dtype=dtype)
        ours, theirs = (torch.autograd.grad(out, x, weights)[0] for out in (y, F.mish(x)))
        torch.testing.assert_close((y, ours), (F.mish(x), theirs))


def test_mish_passes_gradcheck_and_has_a_second_derivative():
    small = torch.linspace(-25, 25, 21, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(itk.Mish(), small)
    assert torch.autograd.gradgradcheck(itk.Mish(), small)
    x, curvatures = torch.randn(300_000, requires_grad=True), []
    for mish in (itk.Mish(), nn.Mish()):
        (slope,) = torch.autograd.grad(mish(x).sum(), x, create_graph=True)
        curvatures += torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close(*curvatures)


def test_own_widths_and_a_one_layer_stem():
    model = itk.XResNet(1, [1, 1], c_out=5, widths=(8, 24), stem_stride=4)
    x = torch.randn(2, 3, 33, 47)
    assert model[:3](x).shape == (2, 24, 5, 6) and model(x).shape == (2, 5)
    for name, value in [("widths", [8]), ("widths", [8, 0]), ("stem_stride", 0)]:
        with pytest.raises(ValueError, match=name):
            itk.XResNet(1, [1, 1], **{name: value})


def test_mish_trains_after_a_thread_first_met_it_in_inference_mode():
    x = torch.randn(1 << 16, dtype=torch.bfloat16, requires_grad=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.inference_mode()(itk.Mish()), x.detach()).result()
        thread.submit(lambda: itk.Mish()(x).sum().backward()).result()
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.mish(x).sum(), x)[0])

"""`WinogradConv2d` against torch's own convolution in float64."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import imgtoolkit as itk


def values_and_gradients(layer, x):
    x = x.detach().to(layer.weight.dtype).requires_grad_()
    out = layer(x)
    return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_and_gradients_are_those_of_conv2d_at_every_size(layout):
    torch.manual_seed(0)
    layer, oracle = itk.WinogradConv2d(48, 50), nn.Conv2d(48, 50, 3, padding=1).double()
    oracle.load_state_dict(layer.state_dict())
    for size in itertools.product((1, 2, 3, 6, 7, 8, 9), repeat=2):
        x = torch.randn(33, 48, *size).relu().contiguous(memory_format=layout)
        found, expected = values_and_gradients(layer, x), values_and_gradients(oracle, x)
        assert found[0].is_contiguous(memory_format=layout)
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).norm() < 1e-4 * theirs.norm(), size


def test_it_takes_under_a_third_of_the_multiplications():
    counts = []
    for layer in (itk.WinogradConv2d(96, 192), nn.Conv2d(96, 192, 3, padding=1)):
        with FlopCounterMode(display=False) as counter:
            layer(torch.ones(128, 96, 7, 7, requires_grad=True)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] < counts[1] / 3


@pytest.mark.parametrize(
    "change",
    [{"training": False}, {"stride": (2, 2)}, {"dilation": (2, 2)}, {"padding_mode": "reflect"}],
)
def test_a_changed_layer_is_a_plain_convolution(change):
    layer, x = itk.WinogradConv2d(48, 48), torch.randn(32, 48, 8, 8)
    vars(layer).update(change)
    assert torch.equal(layer(x), nn.Conv2d.forward(layer, x))


def test_rounded_products_get_a_plain_convolution():
    layer, x = itk.WinogradConv2d(48, 48), torch.randn(32, 48, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), nn.Conv2d.forward(layer, x))
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(layer(x), nn.Conv2d.forward(layer, x))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_tracers_and_diagrams_see_one_convolution():
    model, x = nn.Sequential(itk.WinogradConv2d(48, 48, bias=False)), torch.randn(32, 48, 4, 4)
    expected = nn.Conv2d.forward(model[0], x)
    exported = torch.export.export(model, (x,)).module()
    for traced in (torch.fx.symbolic_trace(model), torch.jit.script(model), exported):
        assert torch.equal(traced(x), expected)
    plain = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1, bias=False))
    ours, theirs = (itk.draw(m, x).frame.drop(columns="type") for m in (model, plain))
    assert ours.equals(theirs)


def test_a_pass_in_inference_mode_does_not_spoil_training():
    layer, x = itk.WinogradConv2d(48, 48), torch.randn(32, 48, 5, 4)
    with torch.inference_mode():
        expected = layer(x)
    assert torch.equal(values_and_gradients(layer, x)[0], expected)

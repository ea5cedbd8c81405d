from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hive_mega.config import BackboneConfig
from hive_mega.errors import UserError
from hive_mega.kernels.attention import packed_attention
from hive_mega.kernels.decode import LEAST_STREAMED, StreamedProducts
from hive_mega.kernels.fp8 import Fp8Products, quantize_rows
from hive_mega.kernels.linear import Products, ResidentLinear
from hive_mega.kernels.lora import Factors, LoraLinear, merge
from hive_mega.kernels.main_grad import attach_main_grad
from hive_mega.kernels.resident import choose_products
from hive_mega.planning.layout import check_fp8_shapes
from hive_mega.train.fp8_check import check_fp8_kernels

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
quick = settings(max_examples=15, deadline=None, derandomize=True)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-3))


def products_or_skip(precision):
    try:
        return choose_products(precision, DEVICE, compiled=False, defers=True)
    except UserError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@quick
@given(lengths=st.lists(st.integers(2, 300), min_size=1, max_size=4))
@example(lengths=[9, 140, 140, 140, 9, 9])
@example(lengths=[30, 46, 2, 41, 33, 130, 129, 7])
def test_packed_attention_equals_each_sequence_alone(dtype, tolerance, lengths):
    torch.manual_seed(0)
    *qkv, upstream = torch.randn(4, sum(lengths), 3, 16, device=DEVICE).to(dtype)
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    ours, exact = [x.clone().requires_grad_() for x in qkv], [x.double().requires_grad_() for x in qkv]
    output = packed_attention(*ours, bounds.to(DEVICE, torch.int32), 300)
    alone = [
        F.scaled_dot_product_attention(*(x[start:end].transpose(0, 1) for x in exact), is_causal=True)
        for start, end in pairwise(bounds)
    ]
    expected = torch.cat(alone, dim=1).transpose(0, 1)
    output.backward(upstream)
    expected.backward(upstream.double())
    assert relative_error(output.detach(), expected.detach()) < tolerance
    assert max(relative_error(a.grad, b.grad) for a, b in zip(ours, exact, strict=True)) < tolerance


@pytest.mark.parametrize("tokens", [1, 16, 1025])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-3), ("fp8", 0.05), ("fp8_te", 0.05)]
)
def test_a_resident_layer_used_many_times_equals_a_plain_one(precision, tolerance, tokens):
    torch.manual_seed(0)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    weight = torch.nn.Parameter(torch.randn(48, 32, device=DEVICE).to(dtype))
    gradient, layer = attach_main_grad(weight), ResidentLinear(weight, products_or_skip(precision))
    xs, upstreams = (torch.randn(40, tokens, width, device=DEVICE).to(dtype) for width in (32, 48))
    layer.prepare(backward=True)
    gradient.total.fill_(torch.nan)  # What the step before left must not count.
    outputs = torch.stack([layer(x) for x in xs.requires_grad_()])
    outputs[:25].backward(upstreams[:25], retain_graph=True)
    gradient.settle()
    outputs[25:].backward(upstreams[25:])
    x, w, upstream = xs.detach().double(), weight.detach().double(), upstreams.double()
    assert relative_error(outputs.detach(), x @ w.T) < tolerance
    assert relative_error(xs.grad, upstream @ w) < tolerance
    assert relative_error(gradient.finish(), torch.einsum("nto,nti->oi", upstream, x)) < tolerance


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2), ("fp8", 0.05), ("fp8_te", 0.05)]
)
def test_a_lora_layer_equals_a_plain_one_beside_two_thin_ones(precision, tolerance):
    torch.manual_seed(0)
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    weight, x, upstream = (
        torch.randn(shape, device=DEVICE).to(dtype) for shape in ((48, 32), (3, 37, 32), (3, 37, 48))
    )
    lora = Factors(weight, rank=5, scale=0.7)
    gradients = [attach_main_grad(torch.nn.init.normal_(factor)) for factor in (lora.a, lora.b)]
    layer = LoraLinear(weight, products_or_skip(precision), lora)
    layer.prepare(backward=True)
    output = torch.stack([layer(tokens) for tokens in x.requires_grad_()])
    output.backward(upstream)
    exact_x, a, b = (each.detach().double().requires_grad_() for each in (x, lora.a, lora.b))
    expected = exact_x @ weight.double().T + 0.7 * (exact_x @ a.T) @ b.T
    expected.backward(upstream.double())
    assert relative_error(output.detach(), expected.detach()) < tolerance
    assert relative_error(x.grad, exact_x.grad) < tolerance
    for gradient, factor in zip(gradients, (a, b), strict=True):  # They never pass through FP8.
        assert relative_error(gradient.finish(), factor.grad) < min(tolerance, 1e-2)


def test_merging_in_bf16_rounds_only_once():
    torch.manual_seed(0)
    weight, a, b = (torch.randn(shape, device=DEVICE).bfloat16() for shape in ((96, 80), (16, 80), (96, 16)))
    once = (weight.double() + 0.3 * b.double() @ a.double()).bfloat16()
    assert (merge(weight, a, b, 0.3) != once).float().mean() < 0.001
    assert (weight + 0.3 * (b @ a) != once).float().mean() > 0.1


@quick
@given(exponents=st.lists(st.integers(-60, 60), min_size=1, max_size=8))
def test_fp8_rounds_each_row_to_its_own_scale(exponents):
    torch.manual_seed(0)
    x = torch.randn(len(exponents), 64) * 2.0 ** torch.tensor(exponents)[:, None]
    values, scale = quantize_rows(torch.cat([x, torch.zeros(1, 64)]).to(DEVICE))
    restored = (values.float() * scale).cpu()
    assert ((restored[:-1] - x).abs() <= x.abs() / 16 + x.abs().amax(1, keepdim=True) * 1e-5).all()
    assert restored[-1].eq(0).all()


def test_in_fp8_a_token_does_not_depend_on_its_neighbours():
    torch.manual_seed(0)
    products, x = products_or_skip("fp8"), torch.randn(5, 64, device=DEVICE).bfloat16()
    operand = products.prepare(torch.randn(32, 64, device=DEVICE).bfloat16())
    alone, beside_giants = (
        products.multiply(products.cast(tokens), operand, forward=True)
        for tokens in (x, torch.cat([x, 1e6 * x]))
    )
    assert beside_giants[:5].equal(alone)


def test_the_start_up_check_passes_sound_fp8_and_stops_a_faulty_kernel():
    class LosesHalfTheGradient(Fp8Products):
        def by_channels(self, pieces):
            return super().by_channels([(values[::2], scale[::2]) for values, scale in pieces])

    backbone = BackboneConfig(width=96, heads=3, mlp_width=128)
    check_fp8_kernels(backbone, products_or_skip("fp8"), DEVICE, compiled=False)
    with pytest.raises(UserError, match=r"gradient of attn\.Wqkv\.weight is off by"):
        check_fp8_kernels(backbone, LosesHalfTheGradient(compiled=False, defers=True), DEVICE, compiled=False)


def test_shapes_that_do_not_suit_fp8_are_refused():
    backbone = BackboneConfig(width=48, heads=6, mlp_width=128)
    check_fp8_shapes(backbone, tensor=3)
    with pytest.raises(UserError, match="3 heads is 24"):
        check_fp8_shapes(backbone, tensor=2)


@pytest.mark.parametrize("rows", range(1, 10))
def test_the_streamed_product_of_a_few_rows_is_the_plain_one(rows, monkeypatch):
    """Of weights that bf16 holds exactly, as published ones are."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    matrix, x = torch.randn(523, 260).bfloat16().float(), torch.randn(rows, 260)
    operand = (products := StreamedProducts(Products())).prepare(matrix)
    assert operand[0].dtype == torch.bfloat16 and matrix.numel() > LEAST_STREAMED
    assert relative_error(products.multiply((x,), operand, True), x.double() @ matrix.double().T) < 1e-5

"""Our Triton kernels against the torch code that they replace. A CPU runs Triton's interpreter."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hive_mega.config import BackboneConfig
from hive_mega.kernels.fp8 import Fp8Products, quantize_rows
from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import Term, attach_main_grad
from hive_mega.kernels.resident import make_resident, resident_layers
from hive_mega.model.backbones import backbone_of
from hive_mega.model.backbones.rotary import rotate, rotation_at
from hive_mega.model.contexts import PackedContext
from hive_mega.model.traits import use_split_order
from tests.kernels.test_kernels import DEVICE, relative_error

pytestmark = pytest.mark.gpu
# Width, heads and the MLP's width. The last are the paper's.
SHAPES = [(80, 5, 112), (64, 2, 128), (5280, 55, 17920)]


def convert_like_torch(values, source, target, _rounding):
    """Triton's interpreter rounds to FP8 wrongly: ties go up, and a carry into the exponent is lost."""
    types = {"fp8e4nv": torch.float8_e4m3fn, "bf16": torch.bfloat16, "fp32": torch.float32}
    converted = torch.from_numpy(values.copy()).view(types[source.name]).to(types[target.name])
    return converted.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()


def check_fp8_gradients():
    from hive_mega.kernels.fp8_triton import TritonFp8Products

    torch.manual_seed(0)
    written, plain = (kind(compiled=False, defers=True) for kind in (TritonFp8Products, Fp8Products))

    def spread(rows, columns):
        return (torch.randn(rows, columns) * 2.0 ** torch.randint(-4, 4, (rows, 1))).to(
            DEVICE, torch.bfloat16
        )

    matrix = spread(144, 208)
    for ours, expected in zip(written.prepare(matrix.T), plain.prepare(matrix.T), strict=True):
        assert ours.float().equal(expected.float())
    terms = [Term(*(plain.cast(spread(tokens, width)) for width in (144, 208))) for tokens in (1, 64, 603)]
    totals = [torch.full((144, 208), torch.nan, device=DEVICE) for _ in range(2)]
    for overwrite in (True, False):
        for products, total in zip((written, plain), totals, strict=True):
            products.accumulate(total, terms[overwrite:], overwrite)
        assert relative_error(*totals) < 1e-3  # Padded otherwise, a sum may round otherwise.


def raw_product(rows, columns, cast):
    """With the exact values that it stands for."""
    values = torch.randn(rows, columns, device=DEVICE).bfloat16()
    scales = [2.0 ** torch.randint(-2, 3, (size, 1), device=DEVICE) for size in (rows, columns)]
    if not cast:
        return [values], values.float().requires_grad_()
    return [values, scales[0], scales[1].bfloat16()], (values * scales[0] * scales[1].T).requires_grad_()


def assert_rounded_alike(operand, exact):
    """A last bit of fp32 may tip the rounding of a few elements."""
    expected = quantize_rows(exact) if len(operand) > 1 else [exact.bfloat16()]
    assert (operand[0].float() != expected[0].float()).float().mean() < 0.003
    assert relative_error(operand[0].float(), expected[0].float()) < 0.004
    assert all(ours.equal(theirs) for ours, theirs in zip(operand[1:], expected[1:], strict=True))


def check_kernels(width, heads, mlp_width, cast):
    from hive_mega.kernels import rows_triton

    (product, exact), (grad, exact_grad) = (
        raw_product(3, 2 * mlp_width, cast),
        raw_product(3, mlp_width, cast),
    )
    gate, up = exact.chunk(2, dim=1)
    hidden = torch.nn.functional.silu(gate) * up
    assert_rounded_alike(rows_triton.gate(product), hidden.detach())
    assert_rounded_alike(
        rows_triton.gate_backward(grad, product), *torch.autograd.grad(hidden, exact, exact_grad)
    )

    product, exact = raw_product(3, 3 * width, cast)
    bias = torch.randn(2, heads, width // heads, device=DEVICE).bfloat16()
    rotation = rotation_at(torch.tensor([0, 7, 900], device=DEVICE), BackboneConfig(width=width, heads=heads))
    q, k, v = exact.view(3, 3, heads, -1).unbind(1)
    expected = [rotate(q + bias[0], rotation, apart=True), rotate(k + bias[1], rotation, apart=True), v]
    for ours, theirs in zip(rows_triton.turn(product, bias, rotation), expected, strict=True):
        assert_rounded_alike([ours], theirs.detach())
    grads = [torch.randn_like(each).bfloat16() for each in expected]
    [passed] = torch.autograd.grad(expected, exact, [each.float() for each in grads])
    assert_rounded_alike(rows_triton.turn_backward(grads, rotation, cast), passed)


def check_block(products, trains, tolerance):
    from hive_mega.train.fused_layers import FusedAttention, FusedMLP, fuse_layers

    backbone = backbone_of(BackboneConfig(width=80, heads=5, mlp_width=112))
    plain = backbone.block().to(DEVICE, torch.bfloat16).requires_grad_(trains)
    use_split_order(plain)
    torch.nn.init.normal_(plain.attn.qk_bias)
    x, upstream = torch.randn(2, 19, 80, device=DEVICE).bfloat16()
    bounds = torch.tensor([0, 6, 19], dtype=torch.int32, device=DEVICE)
    context = PackedContext(backbone.rotation(torch.arange(19, device=DEVICE)), bounds, 19)

    def results(block, fused):
        gradients = [attach_main_grad(each) for each in block.parameters() if trains]
        make_resident(block, products)
        if fused:
            fuse_layers(block)
            assert (type(block.attn), type(block.mlp)) == (FusedAttention, FusedMLP)
        for layer in resident_layers(block):
            layer.prepare(backward=True)
        output = block(leaf := x.clone().requires_grad_(), context)
        output.backward(upstream)
        with torch.no_grad():
            assert block(x, context).equal(output)
        return [output.detach(), leaf.grad, *(each.finish() for each in gradients)]

    for ours, theirs in zip(results(copy.deepcopy(plain), True), results(plain, False), strict=True):
        assert relative_error(ours, theirs) < tolerance


def check_all():
    from triton.runtime import interpreter

    interpreter._convert_float = convert_like_torch
    torch.manual_seed(0)
    for cast in (False, True):
        for shape in SHAPES:
            check_kernels(*shape, cast)
    for trains in (True, False):
        check_block(Products(), trains, 0.02)
        check_block(Fp8Products(compiled=False, defers=True), trains, 0.08)
    check_fp8_gradients()


def test_the_triton_kernels_equal_the_torch_code():
    pytest.importorskip("triton")
    code = f"from {__name__} import check_all; check_all()"
    variables = os.environ | {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}
    subprocess.run([sys.executable, "-c", code], env=variables, cwd=Path(__file__).parents[2], check=True)

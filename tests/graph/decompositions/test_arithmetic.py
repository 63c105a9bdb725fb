"""Norms, attention, masks and bits."""

import math

import pytest
import torch

from engine.graph.rewriting.decompositions import attention, bits, masks, norms
from tests.graph.decompositions.support import Built, assert_same, operand_of, result_of
from tests.models import values

ROWS = torch.tensor([[900.0, -3.0, 40.0], [0.0, 0.0, 0.0], [0.01, 0.02, 0.0]])


def largest_step(built):
    return max(float(built.values[fx].abs().max()) for fx in built.ran() if torch.is_tensor(built.values[fx]))


@pytest.mark.parametrize(("a", "b"), [(ROWS, ROWS[0]), (ROWS, torch.tensor([3, 0, -4]))])
def test_hypot_fits_float16(a, b):
    built = assert_same(
        lambda aten, a, b: aten.hypot(a, b), lambda a, b: norms.hypot(a.builder, a, b, in_float16=True), a, b
    )
    assert largest_step(built) < 65504


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(
    ("x", "op", "eps", "dynamic"),
    [(ROWS, "mean", 1e-6, []), (ROWS, "sum", 0.5, [3]), (torch.full([1, 70000], 2.0), "sum", 0.0, [])],
    ids=["mean", "dynamic sum", "long sum"],
)
def test_root_of_squares_fits_float16(x, op, eps, dynamic, inverse):
    def model(aten, x):
        return (aten.rsqrt if inverse else aten.sqrt)(getattr(aten, op)(x * x, [1]) + eps)

    def root(x):
        return norms.root_of_squares(x.builder, x, [1], eps, operand_of(x, 0, 0), is_mean=op == "mean", inverse=inverse)

    assert largest_step(assert_same(model, root, x, dynamic=dynamic, atol=5e-3 * (x is not ROWS) + 1e-5)) < 65504


@pytest.mark.parametrize("inverse", [False, True])
def test_root_of_variance_fits_float16(inverse):
    built = assert_same(
        lambda aten, x: (aten.rsqrt if inverse else aten.sqrt)(aten.var(x, [1]) + 1e-6),
        lambda x: norms.root_of_variance(x.builder, x, [1], 1e-6, operand_of(x, 0, 0), inverse=inverse),
        ROWS,
    )
    assert largest_step(built) < 65504


def test_the_inverse_root_of_zeros_is_finite_in_float16_with_a_tiny_epsilon():
    def root(x):
        return norms.root_of_squares(x.builder, x, [0], 1e-12, operand_of(x, 0, 0), is_mean=False, inverse=True)

    found = Built(lambda aten, x: aten.rsqrt(aten.sum(x * x, [0]) + 1e-12), root, [torch.zeros(4)]).run()
    assert 58000 < found < 65504


Q, K, V = values(2, 4, 3, 2), values(2, 2, 5, 2), values(2, 2, 5, 6)


@pytest.mark.parametrize(
    ("mask", "is_causal"), [(None, False), (None, True), (values(3, 5), False), (values(2, 1, 1, 5), False)]
)
def test_attention_on_shared_keys(mask, is_causal):
    assert_same(
        lambda aten, q, k, v, m=None: aten.scaled_dot_product_attention(q, k, v, m, 0.0, is_causal, enable_gqa=True),
        lambda q, k, v, m=None: attention.attention_on_shared_keys(q.builder, q, k, v, m, is_causal),
        *[Q, K, V] + [mask] * (mask is not None),
    )


def test_attention_scores():
    q, mask = Q[:, :2], values(3, 5)
    found = result_of(lambda q, k, mask: attention.attention_scores(q, k, 0.5, None, mask), q, K, mask)
    torch.testing.assert_close(found, q @ K.mT * 0.5 + mask)
    torch.testing.assert_close(
        result_of(lambda q, k: attention.attention_scores(q, k, None, 4, None), q, K), q @ K.mT / 4
    )


HIDDEN = torch.tensor([[True] * 5, [False, True, False, True, True], [False] * 5])


@pytest.mark.parametrize("scale", [None, 0.3])
def test_attention_written_out_gives_zeros_for_a_row_that_sees_nothing(scale):
    def model(aten, q, k, v, hidden, base):
        return aten.scaled_dot_product_attention(
            q, k, v, aten.masked_fill(base, hidden, -1e9), scale=scale, enable_gqa=True
        )

    base = torch.tensor([[0.0], [0.0], [-math.inf]]).expand(3, 5)
    hidden = HIDDEN & (torch.arange(5) > 0)
    assert_same(
        model, lambda q, k, v, *_: masks.attention_written_out(q, k, v, operand_of(q, 3), scale), Q, K, V, hidden, base
    )


@pytest.mark.parametrize(
    "masked",
    [
        lambda aten, x, hidden: aten.masked_fill(x, hidden, -1e9),
        lambda aten, x, hidden: aten.where(hidden, aten.scalar_tensor(-1e9), x) * 0.5,
        lambda aten, x, hidden: aten.view(x - aten._to_copy(hidden, dtype=torch.float32) * 1e9, [3, 1, 5]),
    ],
    ids=["filled", "chosen and scaled", "subtracted and viewed"],
)
def test_a_normalized_mask_has_the_same_softmax_and_fits_float16(masked):
    built = assert_same(
        lambda aten, x, hidden: aten.softmax(masked(aten, x, hidden), -1),
        lambda x, hidden: x.builder.stock(masks.mask_normalized(operand_of(x, 0), -1)),
        values(3, 5),
        HIDDEN,
    )
    assert built.values[built.made.fx.args[0]].abs().max() < 65520


def test_float_bits():
    edges = [0.0, -0.0, 1.0, -1.9999999, 1e-45, 1.1e-38, 1.2e-38, 3.4e38, math.inf, -math.inf, math.nan]
    x = torch.cat([torch.tensor(edges), values(60) * 10.0 ** torch.arange(-30, 30)])
    assert torch.equal(result_of(bits.float_bits, x), x.view(torch.int32))


def test_unpacked_codes():
    packed = torch.tensor([[0x1B, 0xC8], [0xFF, 0x00]], dtype=torch.uint8)
    assert result_of(lambda x: bits.unpacked_codes(x, 4, -8, high_first=True), packed).tolist() == [
        [-7, 3, 4, 0],
        [7, 7, -8, -8],
    ]
    found = result_of(lambda x: bits.unpacked_codes(x, 2, -2, high_first=False), packed)
    assert found.dtype == torch.int8 and found.tolist() == [[1, 0, -1, -2, -2, 0, -2, 1], [1] * 4 + [-2] * 4]

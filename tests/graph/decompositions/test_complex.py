"""Complex arithmetic and Fourier transforms, on real and imaginary parts."""

import pytest
import torch

from engine.graph.rewriting.decompositions import complex_arithmetic as arithmetic
from engine.graph.rewriting.decompositions import complex_pairs, fourier, short_time_fourier
from tests.graph.decompositions.support import assert_same, result_of
from tests.models import values


def complex_values(*shape):
    return torch.view_as_complex(values(*shape, 2))


Z, W, X = complex_values(3, 3), complex_values(1, 3), values(3, 3)


def linear(*args, **changes):
    return arithmetic.linear_in([*args, *changes.values()][0].builder, *args, **changes)


CASES = {
    "sum": (lambda aten, z, w: aten.sub(z, w, alpha=2), linear, Z, W),
    "sum with a real": (lambda aten, x, z: aten.add(x, z), linear, X, Z),
    "sum with a number": (lambda aten, z: aten.add(z, 1 - 2j), lambda z: linear(z, 1 - 2j), Z),
    "cat": (lambda aten, z, x: aten.cat([z, x]), lambda z, x: arithmetic.linear_in(z.builder, [z, x], src=None), Z, X),
    "pad": (lambda aten, z: aten.constant_pad_nd(z, [1, 0], 3j), lambda z: linear(z, value=3j), Z),
    "product": (lambda aten, z, w: aten.matmul(w, z), lambda z, w: arithmetic.bilinear_in(z.builder, w, z), Z, W),
    "real times complex": (
        lambda aten, x, z: aten.mul(x, z),
        lambda x, z: arithmetic.bilinear_in(z.builder, x, z),
        X,
        Z,
    ),
    "einsum": (
        lambda aten, z, w: aten.einsum("ij,kj->ik", [z, w]),
        lambda z, w: arithmetic.bilinear_in(z.builder, tensors=[z, w]),
        Z,
        W,
    ),
    "index": (
        lambda aten, z, i: aten.index_select(z, 1, i),
        lambda z, i: arithmetic.on_each_part(z.builder),
        Z,
        torch.tensor([2, 0]),
    ),
    "split": (lambda aten, z: aten.split_with_sizes(z, [1, 2]), lambda z: arithmetic.on_each_part(z.builder), Z),
    "quotient": (lambda aten, z, w: aten.div(z, w), arithmetic.complex_div, Z, W),
    "quotient whose squares overflow": (lambda aten, z, w: aten.div(z, w), arithmetic.complex_div, Z * 1e30, W * 1e30),
    "over a number": (lambda aten, x: aten.div(x, 1 - 2j), lambda x: arithmetic.complex_div(x, 1 - 2j), X),
    "reciprocal": (lambda aten, z: aten.reciprocal(z), arithmetic.complex_reciprocal, Z),
    "square": (lambda aten, z: aten.square(z), arithmetic.complex_square, Z),
    "conjugate": (lambda aten, z: aten.conj_physical(z), arithmetic.conjugate, Z),
    "exp": (lambda aten, z: aten.exp(z), arithmetic.complex_exp, Z),
    "polar": (lambda aten, r, angle: aten.polar(r, angle), arithmetic.from_polar, X.abs(), values(3)),
    "pairs": (lambda aten, x: aten.view_as_complex(x), arithmetic.from_pairs, values(3, 2)),
    "cast": (
        lambda aten, i: aten._to_copy(i, dtype=torch.complex128),
        lambda i: arithmetic.to_complex(i.builder, i),
        torch.tensor([1, -2]),
    ),
    "fill": (lambda aten, z: aten.full_like(z, 2 + 1j), lambda z: arithmetic.to_complex(z.builder, 2 + 1j), Z),
    "parts and back": (
        lambda aten, z: aten.clone(z),
        lambda z: complex_pairs.from_parts(z.builder, *complex_pairs.parts(z.builder, z)),
        Z,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_last_op_has_a_complex_result(case):
    built = assert_same(*CASES[case])
    makers = {fx.target for fx in built.ran() if torch.is_tensor(fx.meta["val"]) and fx.meta["val"].is_complex()}
    assert makers == {torch.ops.aten.complex.default}


def test_a_size_that_is_written_into_a_complex_tensor_is_real():
    assert_same(
        lambda aten, z, mask: aten.masked_fill(z, mask, z.shape[0]),
        lambda z, mask: linear(z, value=z.shape[0]),
        Z,
        X > 0,
        dynamic=[3],
    )


@pytest.mark.parametrize(
    ("call", "x", "arguments"),
    [
        (lambda aten, x: aten.fft_rfft(x, 8), values(2, 5), ([1], [8], False, 0)),
        (lambda aten, x: aten.fft_fft(x, 3, 0, "ortho"), complex_values(5, 2), ([0], [3], False, 0.5)),
        (lambda aten, x: aten.fft_irfftn(x, [3, 7]), complex_values(3, 4), ([0, 1], [3, 7], True, 1)),
        (lambda aten, x: aten.fft_ifft(x), complex_values(1100), ([0], [1100], True, 1)),
    ],
    ids=["padded", "cut", "to real", "in two steps"],
)
def test_fourier(call, x, arguments):
    assert_same(call, lambda x: fourier.fourier(x, *arguments, x.builder.result), x)


def test_waves():
    cosines, sines = result_of(lambda x: fourier.waves(x.builder, 6, 4), X)
    torch.testing.assert_close(torch.complex(cosines, -sines), torch.fft.rfft(torch.eye(6)).T)


@pytest.mark.parametrize(
    ("shape", "width", "normalized", "onesided", "is_complex"),
    [((2, 24), 8, False, True, True), ((21,), 5, True, False, True), ((1, 8), 6, False, True, False)],
)
def test_stft(shape, width, normalized, onesided, is_complex):
    def built(x, window):
        taps = short_time_fourier.centered_window(x.builder, window, width, 8)
        return short_time_fourier.stft(x.builder, x, taps, 8, 3, normalized)

    assert_same(
        lambda aten, x, window: aten.stft.default(x, 8, 3, width, window, normalized, onesided, is_complex),
        built,
        values(*shape),
        values(width),
        dynamic=[24],
    )


@pytest.mark.parametrize(
    ("shape", "normalized", "center", "length", "dynamic"),
    [
        ((2, 5, 6), False, True, None, []),
        ((8, 6), True, False, 30, []),
        ((5, 6), False, True, 7, []),
        ((5, 6), False, True, 20, [6]),
    ],
)
def test_istft(shape, normalized, center, length, dynamic):
    def built(z):
        taps = short_time_fourier.centered_window(z.builder, None, 8, 8)
        return short_time_fourier.istft(z.builder, z, taps, 8, 2, normalized, center, length)

    assert_same(
        lambda aten, z: aten.istft(z, 8, 2, 8, None, center, normalized, None, length),
        built,
        complex_values(*shape),
        dynamic=dynamic,
    )

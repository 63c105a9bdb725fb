"""Models on which a repair could do harm. Each is right in one delegate, also on inputs that the lowering never saw."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from engine import interpret, to_executorch, verify
from tests.models import export, lower, values

MIN = torch.finfo(torch.float32).min
FUTURE = torch.ones(4, 4).triu(1).bool()
PADDING = torch.tensor([True, False, False, False])


def assert_right(body, example, *others, dynamic=None, **options):
    lowered = lower(export(body, *example, dynamic=dynamic), right=False, **options)
    assert (lowered.on_cpu, lowered.findings("warn")) == ([], [])
    result = verify(lowered.program, lowered=lowered.edge, samples=list(others) or None)
    assert result.passed, str(result)


def test_an_outer_product_is_no_square():
    assert_right(lambda s, x: (x.unsqueeze(-1) * x.unsqueeze(-2)).sum(-1).sqrt(), [values(3, 4).abs() + 1])


def test_a_padding_mask_does_not_undercut_a_causal_one():
    def body(s, x, padded):
        return (x + padded.float() * MIN).masked_fill(FUTURE, -torch.inf).softmax(-1)

    assert_right(body, [values(4, 4), torch.zeros(4, dtype=torch.bool)], (values(4, 4), PADDING))


@pytest.mark.parametrize(("rules", "precision"), [("ios18", "fp16"), ("ios18", "fp32"), ("ios17", "fp16")])
def test_left_padding_gives_zeros_and_no_nan(rules, precision):
    def body(s, q, hidden):
        added = torch.zeros(4, 4).masked_fill(hidden, -torch.inf)
        return [functional.scaled_dot_product_attention(q, q, q, mask) for mask in (added, ~hidden)]

    q = values(1, 2, 4, 8)
    assert_right(body, [q, FUTURE], (q, FUTURE | PADDING), rules=rules, precision=precision)


def test_large_scores_do_not_beat_a_mask():
    def body(s, q, k):
        return functional.scaled_dot_product_attention(q * 300, k * 300, k, ~FUTURE)

    assert_right(body, [values(1, 2, 4, 8), values(1, 2, 8, 4).mT.contiguous()], fix=True)


@pytest.mark.slow
def test_a_spectrum_can_be_edited():
    def body(s, x, counts):
        z = torch.fft.rfft(x)
        z[:, 3:] = 0
        z = torch.where(z.real > 0, z / 2j, 1.0).masked_fill(counts > 2, 1j)
        return torch.fft.irfft(z * counts + counts)

    assert_right(body, [values(2, 8), torch.arange(5)])


@pytest.mark.slow
def test_istft_pads_to_its_length_with_fewer_frames():
    def body(s, x):
        return torch.istft(torch.complex(x, x.cos()), 8, 2, window=torch.ones(8), length=20)

    assert_right(body, [values(5, 12)], (values(5, 6),), dynamic=({1: Dim.DYNAMIC(min=2, max=16)},))


@pytest.mark.slow
def test_an_infinite_pixel_does_not_spread():
    def body(s, x):
        resized = [functional.interpolate(x, scale_factor=1.3, mode=mode) for mode in ("nearest", "bilinear")]
        windows = functional.unfold(x[0], 2)
        return [image.sigmoid()[..., 3:, 3:] for image in resized], windows.sigmoid()

    image = values(1, 1, 6, 6)
    assert_right(body, [image], (image.index_put((torch.tensor(0),) * 4, torch.tensor(-torch.inf)),))


def test_as_strided_reads_the_memory_format_that_the_model_asked_for():
    def body(s, x):
        return (x * 2).contiguous(memory_format=torch.channels_last).as_strided((12,), (1,))

    assert_right(body, [values(1, 3, 2, 2)], fix=True)


def test_a_reinterpretation_is_no_reshape():
    assert_right(lambda s, x: x.view(2, 3, 1, 2, 1, 2).view(torch.int32).flatten(), [values(24)], precision="fp32")


def test_a_norm_inside_a_composite_op_gets_no_warning():
    assert_right(lambda s, x: functional.cosine_similarity(x, x.cos()), [values(4, 16)])


def test_the_inverse_deviation_of_a_constant_row_keeps_its_tiny_epsilon():
    def body(s, x):
        return torch.native_layer_norm(x, [4], None, None, 1e-8)[2]

    (got,) = interpret(to_executorch(lower(export(body, values(2, 4))).edge).buffer)("forward", torch.ones(2, 4))
    torch.testing.assert_close(got, torch.full((2, 1), 1e4), atol=0, rtol=0.01)


def test_a_sum_of_exponentials_that_grows_beyond_float16_at_run_time():
    def body(s, x):
        return x.logsumexp([0, 1]), x.log_softmax(0)

    lowered = lower(export(body, values(4, 1), dynamic=({0: Dim("n", min=2, max=200_000)},)))
    run = interpret(to_executorch(lowered.edge).buffer)
    for x in (values(5, 1), values(150_000, 1) / 100):
        for got, want in zip(run("forward", x), body(None, x), strict=True):
            torch.testing.assert_close(got, want, atol=0.02, rtol=0)

"""Kinds of model that Core ML has no ops for, and that stay one delegate with no flag."""

import pytest
import torch
from torch import fft, nn
from torch.export import Dim
from torch.nn import functional

from engine import LoweringError
from tests.models import export, lower, values

LAST = torch.channels_last


def free(*axes, low=2):
    return {axis: Dim.DYNAMIC(min=low, max=400) for axis in axes}


def assert_whole(program, precision="fp32"):
    lowered = lower(program, precision=precision)
    assert (lowered.on_cpu, len(lowered.plan.partitions), lowered.findings("warn")) == ([], 1, [])
    return lowered


def spectrum(s, x):
    return torch.stft(x, 16, 4, window=s.window, return_complex=True)


@pytest.mark.slow
def test_a_log_mel_front_end_at_float16():
    def body(s, x):
        power = torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True)[..., :-1].abs() ** 2
        return (s.bank @ power).clamp(min=1e-10).log10()

    assert_whole(export(body, values(4000) * 0.1, bank=values(8, 201).abs()), "fp16")


@pytest.mark.slow
def test_a_masked_spectrum_of_any_length_becomes_a_wave_again():
    def body(s, x):
        z = spectrum(s, x)
        return torch.istft(z.abs().sigmoid() * z * torch.exp(1j * z.real), 16, 4, window=s.window)

    assert_whole(export(body, values(2, 64), dynamic=(free(1, low=32),), window=torch.hann_window(16)))


@pytest.mark.slow
def test_what_follows_a_replacement_keeps_its_dynamic_sizes():
    def body(s, x):
        return torch.view_as_real(spectrum(s, x)).pow(2).sum(-1).add(1e-3).sqrt()

    dynamic = (free(0) | free(1, low=32),)
    assert_whole(export(body, values(2, 64), dynamic=dynamic, window=torch.hann_window(16)), "fp16")


@pytest.mark.slow
def test_the_options_of_stft_and_istft():
    def body(s, x):
        z = torch.stft(x, 16, 5, 12, s.window[2:14], center=False, normalized=True, onesided=False, return_complex=True)
        wave = torch.istft(spectrum(s, x[0]), 16, 4, window=s.window, normalized=True, length=66)
        return torch.view_as_real(z), wave

    assert_whole(export(body, values(2, 64), window=torch.hann_window(16)))


@pytest.mark.slow
@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_transforms_with_every_norm(norm):
    def body(s, x):
        halves = fft.irfftn(fft.rfftn(x, (3, 7), norm=norm) * 1j, (5, 4), norm=norm)
        mirrored = fft.hfft(fft.ihfft(x, norm=norm).conj(), 7)
        return halves, mirrored, fft.fftshift(fft.ifft2(x, norm=norm)).imag, fft.fft(x, 5, 0, norm).abs()

    assert_whole(export(body, values(4, 6)))


@pytest.mark.slow
def test_a_long_transform_stores_small_tables():
    lowered = assert_whole(export(lambda s, x: fft.irfft(fft.rfft(x) * 2, 15000), values(2, 16000)), "fp16")
    assert len(lowered.edge.to_executorch().buffer) < 1_000_000


@pytest.mark.slow
def test_a_fourier_layer_with_complex_weights():
    def body(s, x):
        modes = torch.zeros(2, 3, 8, 5, dtype=torch.cfloat)
        modes[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", fft.rfft2(x)[:, :, :2, :2], s.weight)
        return fft.irfft2(modes, (8, 8))

    assert_whole(export(body, values(2, 2, 8, 8), weight=torch.view_as_complex(values(2, 3, 2, 2, 2))))


def test_a_complex_tensor_that_is_returned_is_still_made():
    lowered = lower(export(lambda s, x: (z := fft.rfft(x), z.abs().log()), values(4, 6)), precision="fp32")
    assert lowered.on_cpu == ["_fft_r2c", "view_as_real_copy"]


@pytest.mark.slow
def test_windows_of_an_image_whose_batch_and_sides_are_dynamic():
    def body(s, x):
        b, h, w, c = x.shape
        tiles = x.view(b, h // 4, 4, w // 4, 4, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, c).cumsum(1)
        return tiles.view(b, h // 4, w // 4, 4, 4, c).permute(0, 1, 3, 2, 4, 5).reshape(b, h, w, c)

    b, h, w = (Dim(name, min=2, max=8) for name in "bhw")
    assert_whole(export(body, values(2, 8, 12, 3), dynamic=({0: b, 1: 4 * h, 2: 4 * w},)))


@pytest.mark.slow
def test_deformable_attention():
    def body(s, image, queries, anchors):
        offsets = s.offsets(queries).view(2, -1, 2, 2, 3, 2) / s.sides[None, None, None, :, None, :]
        grids = 2 * (anchors[:, :, None, :, None, :] + offsets) - 1
        levels = [grids[:, :, :, level].transpose(1, 2).flatten(0, 1) for level in range(2)]
        return torch.stack([functional.grid_sample(image, grid, align_corners=False) for grid in levels], -2)

    inputs, members = (values(4, 3, 4, 4), values(2, 5, 4), values(2, 5, 2, 2)), {"sides": values(2, 2) + 5}
    assert_whole(export(body, *inputs, dynamic=({}, free(1), free(1)), offsets=nn.Linear(4, 24), **members))


@pytest.mark.slow
def test_many_ops_above_rank_5():
    def body(s, x):
        y = x.view(2, 2, 3, 3, 2, 2)
        filled = torch.zeros(y.shape)
        filled[:, 1] = y.softmax(2)[:, 0]
        moved = y.roll((1, -1), (1, 3)).repeat(1, 2, 1, 1, 1, 2), functional.pad(filled, (1, 0, 0, 0, 0, 1, 2, 0))
        shuffled = x.view(2, 3, 2, 2, 3, 2).permute(5, 3, 1, 4, 2, 0), torch.stack([y, -y], 3).split(1)[1]
        patches = x.view(1, 4, 6, 6).unfold(2, 3, 2).unfold(3, 3, 2)
        return [t.flatten() for t in (*moved, *shuffled, patches, y.max(1)[1], torch.where(y > 0, y, s.other))]

    assert_whole(export(body, values(144), other=values(2, 1, 3, 1, 2, 1)))


@pytest.mark.slow
def test_fold_and_unfold_at_any_size():
    def body(s, x):
        return functional.fold(functional.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1), x.flatten().unfold(
            0, 35, 1
        )

    assert_whole(export(body, values(1, 4, 5, 6), dynamic=(free(2, 3, low=3),)))


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1)).to(
        memory_format=LAST
    )


def test_channels_last_weights_cost_nothing():
    assert_whole(
        export(lambda s, x: (y := s.net(x), y.permute(0, 2, 3, 1).view(-1)), values(1, 3, 8, 8), net=network())
    )


def test_a_channels_last_input_costs_one_copy_and_a_buffer_none():
    def body(s, x):
        return s.memory.add_(s.net(x)).cos()

    memory = torch.zeros(1, 4, 3, 32).to(memory_format=LAST)
    lowered = lower(export(body, values(1, 3, 8, 66).to(memory_format=LAST), net=network(), memory=memory))
    assert (lowered.on_cpu, lowered.plan.state[0].partition) == (["_clone_dim_order"], 0)


def test_a_streaming_cache_is_state():
    def body(s, x):
        joined = torch.cat([s.recent, x], -1)
        s.recent.copy_(joined[..., -32:] * 0.5)
        return s.conv(joined)

    program = export(body, values(1, 4, 5), dynamic=(free(2),), conv=nn.Conv1d(4, 4, 3), recent=torch.zeros(1, 4, 32))
    assert assert_whole(program, "fp16").plan.state[0].partition == 0


@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_an_op_of_another_namespace_is_named_unless_the_app_links_it():
    program = export(lambda s, x: twice(x.cos()).sin(), values(4))
    with pytest.raises(LoweringError, match=r"mine_twice_default \(mine.twice.default\) at .* can run nowhere"):
        lower(program)
    with torch.library._scoped_library("mine", "FRAGMENT") as library:
        library.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
        assert lower(program, right=False).on_cpu == ["twice"]

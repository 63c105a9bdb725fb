"""The short-time Fourier transform and its inverse, as convolutions with windowed sinusoids."""

from __future__ import annotations

from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import is_dynamic, reshape, with_rank
from engine.graph.rewriting.decompositions.complex_pairs import imag, real
from engine.graph.rewriting.decompositions.fourier import waves


def centered_window(builder: ReplacementBuilder, window: FxTensor | None, width: int, n_fft: int) -> FxTensor:
    """A window of this width in float32, padded on both sides to `n_fft` samples. None stands for a window of ones."""
    aten, before = builder.aten, (n_fft - width) // 2
    taps = aten.ones([width]) if window is None else aten._to_copy(window, dtype=torch.float32)
    return aten.constant_pad_nd(taps, [before, n_fft - width - before])


def _kernels(builder: ReplacementBuilder, window: FxTensor, n_fft: int, bins: int, scale: float) -> list[FxTensor]:
    """The weights of a convolution with a channel for each bin: those of the real part, and of the imaginary part."""
    cosines, sines = waves(builder, n_fft, bins)
    return [builder.aten.unsqueeze(wave, 1) for wave in (cosines * (window * scale), sines * (window * -scale))]


def stft(
    builder: ReplacementBuilder, x: FxTensor, window: FxTensor, n_fft: int, hop: int, normalized: bool
) -> FxTensor:
    """The call's `stft`, with a window from `centered_window`. The call's result says how many bins it keeps, and
    whether it is complex."""
    aten, shape = builder.aten, builder.result.shape[: x.rank + 1]
    signal = aten.unsqueeze(with_rank(x, 2), 1)
    kernels = _kernels(builder, window, n_fft, shape[-2], n_fft**-0.5 if normalized else 1)
    spectrum = [reshape(aten.conv1d(signal, kernel, None, [hop]), shape) for kernel in kernels]
    return aten.complex(*spectrum) if builder.result.meta.is_complex() else aten.stack(spectrum, -1)


def istft(
    builder: ReplacementBuilder,
    spectrum: FxTensor,
    window: FxTensor,
    n_fft: int,
    hop: int,
    normalized: bool,
    center: bool,
    length: Any,
) -> FxTensor:
    """The call's `istft` to a real signal, with a window from `centered_window`."""
    aten = builder.aten
    # Only the lower half of the spectrum is read. Each bin but those at its ends also stands for its mirror image.
    bins = n_fft // 2 + 1
    halves = [aten.slice(with_rank(part, 3), 1, 0, bins) for part in (real(spectrum), imag(spectrum))]
    copies = (aten.view(aten.arange(bins), [bins, 1, 1]) * 2 % n_fft > 0).to(torch.float32) + 1
    kernels = _kernels(builder, window, n_fft, bins, n_fft ** (-0.5 if normalized else -1))
    from_real, from_imaginary = (
        aten.conv_transpose1d(half, kernel * copies, None, [hop]) for half, kernel in zip(halves, kernels, strict=True)
    )
    signal = from_real + from_imaginary

    # The frames overlap, so each sample is divided by the sum of the squared windows that cover it.
    frames = halves[0].shape[-1]
    squares = aten.view(window * window, [1, 1, n_fft])
    envelope = aten.conv_transpose1d(aten.ones([1, 1, frames]), squares, None, [hop])

    start = n_fft // 2 if center else 0
    stop = start + length if length is not None else -start if center else None
    if length is not None:
        # torch pads the signal with zeros up to `length`. If it is not known how many are missing, `length` is enough.
        is_known = not is_dynamic(length) and not is_dynamic(frames)
        missing = start + length - n_fft - hop * (frames - 1) if is_known else length
        if is_dynamic(missing) or missing > 0:
            signal = aten.constant_pad_nd(signal, [0, missing], 0.0)
            envelope = aten.constant_pad_nd(envelope, [0, missing], 1.0)
    return reshape(aten.slice(signal, 2, start, stop) / aten.slice(envelope, 2, start, stop), builder.result.shape)

# yaml-language-server: $schema=../../schema/rules.schema.json
# Fourier transforms as matrix products with a precomputed DFT basis. complex_pairs.yaml splits their complex results
# into real and imaginary parts.
format: 3
groups:
  # The last axis holds a one-sided spectrum: in the result of a transform from real values, and in the input of a
  # transform to real values.
  FFTS_FROM_REAL: [aten.fft_rfft, aten.fft_rfft2, aten.fft_rfftn, aten.fft_ihfft, aten.fft_ihfft2, aten.fft_ihfftn,
    aten._fft_r2c]
  FFTS_TO_REAL: [aten.fft_irfft, aten.fft_irfft2, aten.fft_irfftn, aten.fft_hfft, aten.fft_hfft2, aten.fft_hfftn,
    aten._fft_c2r]
  ALWAYS_INVERSE: [aten.fft_ifft, aten.fft_ifft2, aten.fft_ifftn, aten.fft_irfft, aten.fft_irfft2, aten.fft_irfftn,
    aten.fft_ihfft, aten.fft_ihfft2, aten.fft_ihfftn, aten._fft_c2r]
rules:
  - id: fft-as-products
    summary: Core ML has no Fourier transform, so it becomes a matrix product with a precomputed DFT basis
    why: >-
      Above 1,024 points it is factored into two shorter transforms. Any axis may be dynamic, but not the number of
      points.
    ops: [FFTS_FROM_REAL, FFTS_TO_REAL, aten.fft_fft, aten.fft_fft2, aten.fft_fftn, aten.fft_ifft, aten.fft_ifft2,
          aten.fft_ifftn, aten._fft_c2c]
    let:
      # Without dims, it transforms as many of the last axes as `s` has sizes, or else all.
      axes: dim_list(range(-len(s), 0) if dim is None and s is not None else dim, self.rank)
      # The result has the number of points of each axis, except of one that it halves.
      asked: n or (s[-1] if s and s[-1] != -1 else self.shape[axes[-1]])
      last_length: asked if node.op in FFTS_FROM_REAL else result.shape[axes[-1]]
      lengths: "[result.shape[d] for d in axes[:-1]] + [last_length]"
      is_inverse: forward == False or node.op in ALWAYS_INVERSE
      # The result is divided by the number of points to this power.
      power: >-
        normalization / 2 if normalization is not None
        else 0.5 if norm == 'ortho' else 1 if is_inverse != (norm == 'forward') else 0
    when: >-
      len(axes) > 0 and static(lengths + [result.shape[axes[-1]]]) and is_read_in_parts
      and all(factors(length)[-1] <= 4096 for length in lengths)
    verdict: repair
    reason: its {lengths} points are transformed by matrix products, on real and imaginary parts
    replace: fourier(self, axes, lengths, is_inverse, power, result)
    # A loud bin's terms cancel in the other bins, and leave their rounding there.
    assumes: {finite: true, rounds_at_peak: true}
    examples:
      - {call: "aten.fft_irfftn(aten.fft_rfftn(x, [4, 7], [0, 2], 'ortho'), [5, 6], [0, 2], 'forward')", x: "f32[3,2..4,6]"}
      - {call: "aten.fft_irfft(aten.fft_rfft(x, 8), 8)", x: "f32[2,5..12]"}
      - {call: "aten.fft_hfft(aten.fft_ihfft(x))", x: "f32[2,6]"}
      - {call: "aten._fft_c2r(aten._fft_r2c(x, [1], 0, True), [1], 2, 6)", x: "f32[2,6]"}
      - {call: "aten.fft_rfft(x)", x: "f32[2,8]", fires: false}
      - {call: "aten.view_as_real(aten.fft_fftn(x, []))", x: "f32[2]", fires: false}

  - id: stft-as-convolution
    summary: Core ML has no short-time Fourier transform, so it becomes a convolution with windowed sinusoids
    ops: [aten.stft.default, aten.istft]
    let:
      hop: hop_length or n_fft // 4
      width: win_length or n_fft
      taps: centered_window(window, width, n_fft)
    when: >-
      static([n_fft, hop, width]) and n_fft <= 4096 and (window is None or window.dtype in FLOATS) and is_read_in_parts
    cases:
      forward:
        ops: [aten.stft.default]
        when: self.dtype == 'float32' and not align_to_window
        replace: stft(self, taps, n_fft, hop, normalized)
      inverse:
        ops: [aten.istft]
        when: self.dtype == 'complex64' and not return_complex
        replace: istft(self, taps, n_fft, hop, normalized, center, length)
    verdict: repair
    reason: replaced with a convolution with windowed sinusoids, since Core ML has no Fourier transform
    assumes: {finite: true}
    examples:
      - call: aten.istft(aten.mul(aten.stft(x, 8, 2, 6, w, False, None, True), 2), 8, 2, 6, w)
        x: f32[2,24]
        w: const f32[6] = [0.2, 0.6, 1.0, 0.9, 0.5, 0.1]
        fires: [forward, inverse]
      - call: aten.istft(aten.complex(x, aten.cos(x)), 4, 1, 4, None, True, False, None, 7)
        x: f32[3,4..12]
        fires: inverse
      - call: "[aten.stft(x, 8, 2, 8, w, False, None, True), aten.istft(z, 8, 2, 8, w)]"
        x: f32[2,24]
        z: c128[5,4]
        w: const f32[8] = 0.5
        fires: false
        near: [forward, inverse]

  - id: fftshift-as-roll
    summary: fftshift is a roll, but decomposes into arithmetic on indices that has no converter
    ops: [aten.fft_fftshift, aten.fft_ifftshift]
    let:
      axes: range(self.rank) if dim is None else dim
    when: len(axes) > 0 and static([self.shape[d] for d in axes])
    verdict: repair
    reason: replaced with a roll, since its own pieces have no converter
    replace: aten.roll(self, [(self.shape[d] + (node.op == 'aten.fft_ifftshift')) // 2 for d in axes], axes)
    examples:
      - {call: "[aten.fft_fftshift(x), aten.fft_ifftshift(x, [1])]", x: "f32[4,5]"}
      - {call: "aten.roll(x, [2], [0])", x: "f32[4,5]", fires: false}

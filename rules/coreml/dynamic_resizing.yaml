# yaml-language-server: $schema=../../schema/rules.schema.json
# Resizing from or to a size that is known only at run time.
format: 3
groups:
  NEAREST_RESIZES: [aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec]
  EXACT_NEAREST_RESIZES: [aten._upsample_nearest_exact1d.vec, aten._upsample_nearest_exact2d.vec,
                          aten._upsample_nearest_exact3d.vec]
  LINEAR_RESIZES: [aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec]
  ANTIALIASED_RESIZES: [aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec]
rules:
  - id: resize-at-run-time
    summary: MIL cannot resize by a ratio that is known only at run time, so each axis is resampled with ordinary ops
    why: >-
      The positions are computed in float32, in the same steps as in torch, since a nearest pixel depends on their
      rounding. The rule integers-through-floats keeps them in float32.
    ops: [NEAREST_RESIZES, EXACT_NEAREST_RESIZES, LINEAR_RESIZES, aten.upsample_bicubic2d.vec, ANTIALIASED_RESIZES]
    needs_fix: true
    let:
      has_mil_op: >-
        node.op in ['aten.upsample_nearest1d', 'aten.upsample_nearest2d', 'aten.upsample_linear1d', 'aten.upsample_bilinear2d']
        and scale_factors is not None and all(f == int(f) for f in scale_factors)
        or node.op == 'aten.upsample_bilinear2d' and output_size is not None and static(output_size)
      # Core ML computes a size with integers, so each factor must be a fraction that rounds as the float does.
      denominators: >-
        [[q for q in range(1, 101) if all(int(k * q * f) == k * int(q * f) and int((k * q + 1) * f) == (k * q + 1) * int(q * f) // q
        for k in range(1, 9)) and q * f == int(q * f)][:1] for f in scale_factors or []]
      has_fractions: >-
        all(len(q) == 1 and all(int(k * q[0] * f) == k * int(q[0] * f) for k in range(1, 200))
        for q, f in zip(denominators, scale_factors or []))
      axes: range(input.rank - 2)
      old: input.shape[2:]
      new: >-
        output_size if scale_factors is None
        else [old[d] * int(denominators[d][0] * scale_factors[d]) // denominators[d][0] for d in axes]
      counts: "[[aten.scalar_tensor(n, dtype='float32') for n in [old[d], new[d]]] for d in axes]"
      # How far apart the new pixels are, in old pixels.
      steps: >-
        [(a - 1) / aten.clamp(b - 1, 1) for a, b in counts] if align_corners
        else [a / b for a, b in counts] if scale_factors is None else [aten.scalar_tensor(1 / f) for f in scale_factors]
      pixels: "[aten._to_copy(aten.arange(n), dtype='float32') for n in new]"
      centers: "[(pixels[d] + 0.5) * steps[d] for d in axes]"
      positions: "[pixels[d] * steps[d] if align_corners else centers[d] - 0.5 for d in axes]"
      last: "[aten.scalar_tensor(n - 1, dtype='int64') for n in old]"
    when: not static(input.shape[2:] + result.shape[2:]) and result.dtype in FLOATS and not has_mil_op and has_fractions
    cases:
      nearest:
        ops: [NEAREST_RESIZES, EXACT_NEAREST_RESIZES]
        let:
          sampled: "[pixels[d] * steps[d] for d in axes] if node.op in NEAREST_RESIZES else centers"
        reason: its pixels are gathered at positions that are computed at run time
        replace: >-
          gathered(input, [aten.minimum(aten._to_copy(aten.floor(sampled[d]), dtype='int64'), last[d]) for d in axes])
      linear:
        ops: [LINEAR_RESIZES]
        let:
          inside: "[aten.clamp(p, 0) for p in positions]"
          below: "[aten._to_copy(aten.floor(p), dtype='int64') for p in inside]"
          share: "[p % 1 for p in inside]"
        reason: along each axis it becomes a weighted sum of two gathers
        replace: >-
          interpolated(without_infinities(input), [[[aten.minimum(below[d], last[d]), 1 - share[d]],
          [aten.minimum(below[d] + 1, last[d]), share[d]]] for d in axes])
      cubic:
        ops: [aten.upsample_bicubic2d.vec]
        let:
          below: "[aten._to_copy(aten.floor(p), dtype='int64') for p in positions]"
          # The cubic convolution kernel with a = -0.75, at the four nearest pixels.
          weights: >-
            [[t * u * u * -0.75, (t * 1.25 - 2.25) * t * t + 1, (u * 1.25 - 2.25) * u * u + 1, u * t * t * -0.75]
            for t, u in [[share, 1 - share] for share in [p % 1 for p in positions]]]
        reason: along each axis it becomes a weighted sum of four gathers
        replace: >-
          interpolated(without_infinities(input),
          [[[aten.minimum(aten.clamp(below[d] + k - 1, 0), last[d]), weights[d][k]] for k in range(4)] for d in axes])
      antialiased:
        ops: [ANTIALIASED_RESIZES]
        let:
          # From each new pixel to each old one. The filter is stretched where the image shrinks.
          distances: >-
            [aten.clamp(abs(aten._to_copy(aten.arange(old[d]), dtype='float32') - aten.unsqueeze(centers[d], 1) + 0.5)
            * (1 / aten.clamp(steps[d], 1)), None, 2) for d in axes]
          # A triangle, without the weights that are only rounding errors, or the cubic convolution kernel with a = -0.5.
          weights: >-
            [aten.where(t < 0.99999, 1 - t, t * 0) if node.op == 'aten._upsample_bilinear2d_aa'
            else aten.where(t < 1, (t * 1.5 - 2.5) * t * t + 1, (((t - 5) * t + 8) * t - 4) * -0.5) for t in distances]
        reason: along each axis it becomes a matrix product, with weights that are computed at run time
        replace: multiplied(without_infinities(input), [w / aten.sum(w, [1], True) for w in weights])
        # A weight near 0 has an absolute rounding error, which shows beside a much larger pixel.
        assumes: {rounds_at_peak: true}
    verdict: repair
    assumes: {finite: true, clamps_from: .inf}
    examples:
      - call: >-
          [aten.upsample_nearest2d.vec(x, [x.shape[3] + 3, 7], None), aten.upsample_bilinear2d.vec(x, None, False, [1.5, 0.5])]
        x: f32[1,2,5,6..12]
        precision: fp16
        fires: [nearest, linear]
      - call: >-
          [aten.upsample_bicubic2d.vec(x, [3, 7], True, None), aten._upsample_bilinear2d_aa.vec(x, [3, 4], False, None)]
        x: f32[1,2,5,6..12]
        fires: [cubic, antialiased]
      - call: >-
          [aten.upsample_nearest1d.vec(x, [7], None), aten._upsample_nearest_exact1d.vec(x, [3], None),
          aten.upsample_linear1d.vec(x, [7], True, None)]
        x: f32[1,2,5..12]
        fires: [nearest, linear]
      - call: >-
          [aten.upsample_nearest3d.vec(x, [3, 1, 7], None), aten._upsample_nearest_exact3d.vec(x, None, [2.0, 1.0, 1.5]),
          aten.upsample_trilinear3d.vec(x, [3, 2, 7], False, None)]
        x: f32[1,1,2,3,5..12]
        fires: [nearest, linear]
      - call: "[aten._upsample_nearest_exact2d.vec(x, [3, 7], None), aten._upsample_bicubic2d_aa.vec(x, [3, 7], False, None)]"
        x: f32[1,2,5,6..12]
        fires: [nearest, antialiased]
      - call: >-
          [aten.upsample_nearest2d.vec(x, None, [2.0, 2.0]), aten.upsample_bilinear2d.vec(x, [4, 4], False, None),
          aten.upsample_bicubic2d.vec(y, [2, 2], False, None), aten._upsample_bilinear2d_aa.vec(y, [4, 4], False, None)]
        x: f32[1,1,3,3..6]
        y: f32[1,1,3,3]
        fires: false
        near: [nearest, linear, cubic, antialiased]

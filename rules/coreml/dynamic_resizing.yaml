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
      has_fractions: all(is_plain_fraction(f) for f in scale_factors or [])
    when: not static(input.shape[2:] + result.shape[2:]) and result.dtype in FLOATS and not has_mil_op and has_fractions
    cases:
      nearest:
        ops: [NEAREST_RESIZES, EXACT_NEAREST_RESIZES]
        reason: its pixels are gathered at positions that are computed at run time
        replace: resize_nearest(input, output_size, scale_factors, exact=node.op in EXACT_NEAREST_RESIZES)
      linear:
        ops: [LINEAR_RESIZES]
        reason: along each axis it becomes a weighted sum of two gathers
        replace: resize_linear(input, output_size, scale_factors, align_corners)
      cubic:
        ops: [aten.upsample_bicubic2d.vec]
        reason: along each axis it becomes a weighted sum of four gathers
        replace: resize_cubic(input, output_size, scale_factors, align_corners)
      antialiased:
        ops: [ANTIALIASED_RESIZES]
        reason: along each axis it becomes a matrix product, with weights that are computed at run time
        replace: >-
          resize_antialiased(input, output_size, scale_factors, align_corners, cubic=node.op == 'aten._upsample_bicubic2d_aa')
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

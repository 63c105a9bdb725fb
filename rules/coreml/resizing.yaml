# yaml-language-server: $schema=../../schema/rules.schema.json
# Resizing and sampling of images.
format: 3
let:
  # The scale factors, if the resize was given factors and not only an output size.
  given_factors: >-
    scale_factors or ([] if scales_h is None and scales_w is None
    else [[scales_h, scales_w][d] or result.shape[2 + d] / args[0].shape[2 + d] for d in range(2)])
rules:
  - id: resize-as-products
    summary: no MIL resize op samples the way this one does, so it becomes two matrix products with precomputed weights
    why: The weights are obtained by applying torch's own op to an identity matrix.
    ops: [aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa, aten.upsample_bilinear2d, aten.upsample_nearest2d]
    let:
      old: args[0].shape[2:]
      new: result.shape[2:]
      is_fractional: any(n * f != int(n * f) for n, f in zip(old, given_factors))
    when: static(old + new) and max(old + new) <= 4096 and result.dtype in FLOATS and not args[0].constant
    cases:
      antialiased:
        ops: [aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa]
        when: node.op == 'aten._upsample_bicubic2d_aa' or align_corners or any(b < a for a, b in zip(old, new))
      fractional:
        ops: [aten._upsample_bilinear2d_aa, aten.upsample_bilinear2d]
        when: not align_corners and is_fractional
      nearest:
        ops: [aten.upsample_nearest2d]
        when: is_fractional
        reason: its rows and columns are gathered at the positions that torch samples
        replace: resize_by_stored_positions(args[0])
    verdict: repair
    reason: replaced with two matrix products, since no MIL resize op samples this way
    replace: resize_by_stored_weights(args[0], given_factors)
    assumes: {finite: true, clamps_from: .inf}
    examples:
      - call: >-
          [aten._upsample_bicubic2d_aa.vec(x, [3, 4], False, None), aten.upsample_bilinear2d.vec(x, None, False, [1.7, 0.6]),
          aten.upsample_nearest2d.vec(x, None, [2.01, 1.3])]
        x: f32[2..4,2,7,9]
        fires: [antialiased, fractional, nearest]
      - {call: "aten.upsample_nearest2d.vec(aten.permute(x, [0, 3, 1, 2]), None, [2.01, 1.3])", x: "f32[1,2,156,5]", fires: nearest}
      - call: >-
          [aten._upsample_bilinear2d_aa.vec(x, [8, 8], False, None), aten.upsample_bilinear2d.vec(x, None, False, [1.5, 1.5]),
          aten.upsample_nearest2d.vec(x, None, [1.5, 1.5])]
        x: f32[1,1,4,4]
        fires: false
        near: [antialiased, fractional, nearest]

  - id: antialiased-resize
    summary: antialiased resizing converts as plain bilinear sampling
    ops: [aten._upsample_bilinear2d_aa]
    when: align_corners or any(new < old for new, old in zip(result.shape[2:], args[0].shape[2:]))
    verdict: cpu
    reason: shrinking {args[0].shape[2:]} to {result.shape[2:]} needs a low-pass filter, which the converter drops
    help: Pass antialias=False or fix=True, or shrink with average pooling.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/5728"}]
    examples:
      - {call: "aten._upsample_bilinear2d_aa.vec(x, [3, 3], False, None)", x: "f32[1,1,12..20,12]"}
      - {call: "aten._upsample_bilinear2d_aa.vec(x, [8, 8], False, None)", x: "f32[1,1,4,4]", fires: false}

  - id: resize-sizes
    summary: MIL resizes by a factor or to a size that is known at export, and samples by the ratio of the sizes
    ops: [aten.upsample_bilinear2d, aten.upsample_nearest2d, aten._upsample_bilinear2d_aa]
    cases:
      fractional:
        when: >-
          not align_corners and any(f != int(f) and (not static(n) or n * f != int(n * f))
          for n, f in zip(args[0].shape[2:], given_factors))
        reason: "{args[0].shape[2:]} times {given_factors} is not an integer, so torch samples other positions"
        help: Pass size=, or fix=True, which gathers the pixels that torch samples.
      dynamic:
        when: >-
          output_size is not None and not given_factors
          and (not static(output_size) or node.op == 'aten.upsample_nearest2d' and not static(args[0].shape[2:]))
        reason: the ratio of the sizes is known only at run time
        help: Resize by an integer scale_factor, or pass fix=True, which gathers the pixels that torch samples.
      size-and-scale:
        when: >-
          not align_corners and any(f is not None and f == int(f) and static(new) and (not static(old) or old * f != new)
          for f, old, new in zip([scales_h, scales_w], args[0].shape[2:], result.shape[2:]))
        reason: it is given both a size and a scale, and torch samples by the scale
        help: Pass only one of them, as F.interpolate does.
    verdict: cpu
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2843"}]
    examples:
      - {call: "aten.upsample_bilinear2d.vec(x, None, False, [1.7, 1.7])", x: "f32[1,1,4,4..9]", fires: fractional}
      - {call: "aten.upsample_nearest2d.vec(x, [3 * x.shape[2], 4], None)", x: "f32[1,1,4..9,4]", fires: dynamic}
      - {call: "aten.upsample_bilinear2d.vec(x, None, False, [1.5, 1.5])", x: "f32[1,1,4,4]", fires: false, near: fractional}
      - {call: "aten.upsample_nearest2d.vec(x, [8, 8], None)", x: "f32[1,1,4,4]", fires: false, near: dynamic}
      - {call: "aten.upsample_nearest2d.default(x, [8, 8], 2.0)", x: "f32[1,1,3,2]", fires: size-and-scale}
      - {call: "aten.upsample_nearest2d.default(x, [8, 8], 2.0)", x: "f32[1,1,4,2]", fires: false, near: size-and-scale}

  - id: resize-dynamic-to-fixed
    summary: the converter divides by the input's size, which fails when that is dynamic
    ops: [aten.upsample_bilinear2d]
    let:
      sampling: "'STRICT_ALIGN_CORNERS' if align_corners else 'UNALIGN_CORNERS'"
    when: output_size is not None and static(output_size) and not static(args[0].shape[2:])
    verdict: repair
    reason: resized straight to its output size, since the converter cannot divide by a dynamic one
    convert: >-
      mil.resize(x=args[0], shape=output_size, resized_dims=2, sampling_mode=sampling) if ios >= 17
      else mil.resize_bilinear(x=args[0], target_size_height=output_size[0], target_size_width=output_size[1],
      sampling_mode=sampling)
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/06d0482b0c1e1adf2b0d2436afbfe2fce817d8f3"}]
    examples:
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4..9,5]"}
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4,5]", fires: false}

  - id: resize-1d
    summary: the 1-D resize converters need static sizes and a scale that gives an integer output size
    ops: [aten.upsample_linear1d, aten.upsample_nearest1d]
    let:
      ratios: scale_factors or ([] if scales is None else [scales])
      length: args[0].shape[2]
    when: >-
      any(f != int(f) and (not static(length) or length * f != int(length * f)) for f in ratios)
      or not ratios and not static([length] + output_size)
    verdict: decompose
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2837"}]
    examples:
      - {call: "aten.upsample_linear1d(x, None, False, [1.7])", x: "f32[1,2,4]"}
      - {call: "aten.upsample_linear1d(x, None, False, [2.0])", x: "f32[1,2,4]", fires: false}

  - id: grid-sampler-mode
    summary: MIL samples only images, bilinearly or by the nearest pixel
    ops: [aten.grid_sampler]
    when: interpolation_mode == 2 or input.rank != 4
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.grid_sampler(x, g, 2, 0, False)", x: "f32[1,1,4,4]", g: "f32[1,2,2,2]"}
      - {call: "aten.grid_sampler(x, g, 0, 0, False)", x: "f32[1,1,4,4]", g: "f32[1,2,2,2]", fires: false}

  - id: grid-sampler-2d
    summary: coremltools converts grid_sampler, but not the equivalent grid_sampler_2d
    ops: [aten.grid_sampler_2d]
    when: interpolation_mode != 2
    verdict: repair
    reason: replaced with the equivalent grid_sampler, which coremltools converts
    replace: aten.grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)
    examples:
      - {call: "aten.grid_sampler_2d(x, g, 0, 1, False)", x: "f32[1,1,4,4]", g: "f32[1,2,2,2]"}
      - {call: "aten.grid_sampler(x, g, 0, 1, False)", x: "f32[1,1,4,4]", g: "f32[1,2,2,2]", fires: false}

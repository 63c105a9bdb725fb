# yaml-language-server: $schema=../../schema/rules.schema.json
# Resizing and sampling of images.
format: 1
rules:
  - id: antialiased-resize
    summary: antialiased resizing converts as plain bilinear sampling
    ops: [aten._upsample_bilinear2d_aa]
    when: align_corners or any(new < old for new, old in zip(result.shape[2:], args[0].shape[2:]))
    verdict: cpu
    reason: shrinking {args[0].shape[2:]} to {result.shape[2:]} needs a low-pass filter, which the converter drops
    help: Pass antialias=False, or shrink with average pooling.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/5728"}]
    examples:
      - {call: "aten._upsample_bilinear2d_aa.vec(x, [3, 3], False, None)", x: "f32[1,1,12,12]"}
      - {call: "aten._upsample_bilinear2d_aa.vec(x, [8, 8], False, None)", x: "f32[1,1,4,4]", fires: false}

  - id: resize-sizes
    summary: MIL resizes by a factor or to a size that is known at export, and samples by the ratio of the sizes
    ops: [aten.upsample_bilinear2d, aten.upsample_nearest2d, aten._upsample_bilinear2d_aa]
    let:
      factors: scale_factors or ([] if scales_h is None else [scales_h, scales_w])
    cases:
      fractional:
        when: >-
          not align_corners and any(f != int(f) and (not static(n) or n * f != int(n * f))
          for n, f in zip(args[0].shape[2:], factors))
        reason: "{args[0].shape[2:]} times {factors} is not whole, so torch samples other positions"
        help: Pass size= or recompute_scale_factor=True.
      dynamic:
        when: >-
          output_size is not None and not factors
          and (not static(output_size) or node.op == 'aten.upsample_nearest2d' and not static(args[0].shape[2:]))
        reason: the ratio of the sizes is known only at run time
        help: Resize by a whole scale_factor.
    verdict: cpu
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2843"}]
    examples:
      - {call: "aten.upsample_bilinear2d.vec(x, None, False, [1.7, 1.7])", x: "f32[1,1,4,4]", fires: fractional}
      - {call: "aten.upsample_nearest2d.vec(x, [3 * x.shape[2], 4], None)", x: "f32[1,1,4..9,4]", fires: dynamic}
      - {call: "aten.upsample_bilinear2d.vec(x, None, False, [1.5, 1.5])", x: "f32[1,1,4,4]", fires: false, near: fractional}
      - {call: "aten.upsample_nearest2d.vec(x, None, [2.0, 2.0])", x: "f32[1,1,4..9,4]", fires: false, near: dynamic}

  - id: resize-dynamic-to-fixed
    summary: the converter divides by the input's size, which fails when that is dynamic
    ops: [aten.upsample_bilinear2d]
    when: output_size is not None and static(output_size) and not static(args[0].shape[2:])
    verdict: repair
    convert: >-
      mil.resize_bilinear(x=args[0], target_size_height=output_size[0], target_size_width=output_size[1],
      sampling_mode='STRICT_ALIGN_CORNERS' if align_corners else 'UNALIGN_CORNERS')
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/06d0482b0c1e1adf2b0d2436afbfe2fce817d8f3"}]
    examples:
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4..9,5]"}
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4,5]", fires: false}

  - id: resize-1d
    summary: the 1-D resize converters need static sizes and a whole result
    ops: [aten.upsample_linear1d, aten.upsample_nearest1d]
    let:
      factors: scale_factors or ([] if scales is None else [scales])
      length: args[0].shape[2]
    when: >-
      any(f != int(f) and (not static(length) or length * f != int(length * f)) for f in factors)
      or not factors and not static([length] + output_size)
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

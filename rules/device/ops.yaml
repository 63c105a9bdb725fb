# yaml-language-server: $schema=../../schema/rules.schema.json
# MIL ops that are reported to crash or to compute wrong values on a device. These rules run on MIL, so it does not
# matter whether a converter, a pass or another rule built the op.
format: 3
let:
  is_grouped_dilated: x.rank == 3 and groups.value == 2 and dilations.value > 1
rules:
  - id: integer-linear
    summary: a linear op on integers is reported not to load
    scope: mil
    before: saving
    ops: [mil.linear]
    let:
      product: mil.matmul(x=x, y=weight, transpose_y=True)
    when: result.dtype in INTS
    verdict: repair
    reason: it is replaced by a matmul, since a linear op on integers is reported not to load
    replace: product if bias is None or bias.peak == 0 else product + bias
    evidence:
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/11691"}
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2575"}
    examples:
      - {call: "aten.addmm(b, x, w)", x: "i32[2,4]", w: "const i32[4,3]", b: "const i32[3]"}
      - {call: "aten.mm(x, w)", x: "i32[2,4]", w: "i32[4,3]", fires: false}

  - id: grouped-dilated-conv
    summary: a dilated 1-D convolution with 2 groups is reported to crash
    why: The exact trigger is not known. Both reported models have 2 groups and a dilation of 2.
    scope: mil
    before: common::const_elimination
    ops: [mil.conv]
    when: is_grouped_dilated and weight.known
    verdict: repair
    reason: each of its 2 groups becomes a separate convolution, since the dilated grouped form is reported to crash
    replace: conv_by_group(2, whole_weight=False)
    evidence: &dilated
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2574"}
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/11688"}
    examples:
      - {call: "aten.conv1d(x, w, b, [1], [1], [2], 2)", x: "f32[2,4,9]", w: "const f32[6,2,3]", b: "const f32[6]"}
      - {call: "mil.conv(x=x, weight=w, dilations=[2], groups=4)", x: "f32[2,4,9]", w: "const f32[4,1,3]", fires: false}

  - id: grouped-dilated-conv-compressed
    summary: a dilated 1-D convolution with 2 groups is reported to crash, and its compressed weight cannot be split
    scope: mil
    before: saving
    ops: [mil.conv]
    when: is_grouped_dilated and not weight.known
    verdict: repair
    reason: each of its 2 groups is convolved with the whole weight, since the dilated grouped form is reported to crash
    help: That doubles its work. An uncompressed weight is split instead.
    replace: conv_by_group(2, whole_weight=True)
    evidence: *dilated
    examples:
      - call: mil.conv(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s), dilations=[2], groups=2)
        x: f32[2,4,9]
        w: const i8[2,2,3]
        s: const f32[2,1,1]
      - {call: "mil.conv(x=x, weight=w, dilations=[2], groups=2)", x: "f32[2,4,9]", w: "const f32[2,2,3]", fires: false}

  - id: round-ties
    summary: how a device rounds ties (x.5) is reported to depend on its backend
    scope: mil
    # This must be a pass that runs only once, since the replacement contains round ops too.
    before: common::lower_complex_dialect_ops
    ops: [mil.round]
    let:
      nearest: stock()
    when: not x.known
    verdict: repair
    reason: ties are explicitly rounded to even, as in torch, since devices are reported to differ
    replace: where(abs(x - nearest) == 0.5, stock(x=x * 0.5) * 2, nearest)
    evidence: [{grade: reported, source: "https://github.com/webmachinelearning/webnn/issues/817"}]
    examples:
      - {call: "aten.round(x)", x: "f32[7] = [0.5, 1.5, 2.5, -2.5, -3.5, 0.7, inf]"}
      - {call: "mil.floor(x=x)", x: "f32[4]", fires: false}

  - id: resize-bilinear
    summary: >-
      coremltools' tests mark resize_bilinear as crashing on the GPU, and before iOS 17 no other op can replace it
    scope: mil
    before: saving
    ops: [mil.resize_bilinear]
    when: node.compute_units in ['all', 'cpu_and_gpu']
    verdict: repair
    reason: its delegate's compute units leave out the GPU, where resize_bilinear is reported to crash
    help: To keep the GPU, use the ios17 pack or a later one, or give the input a static size.
    avoids: gpu
    evidence:
      - grade: reported
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/coremltools/converters/mil/mil/ops/tests/iOS14/test_image_resizing.py#L77
        note: An expected failure in a test, which may be stale.
    examples:
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4..9,5]", target: 16}
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4..9,5]", target: 17, fires: false}

  - id: constants-in-concat
    summary: a concat with several constants before a run-time tensor was measured to shift rows on the Neural Engine
    why: The exact trigger is not known. Every form with one constant was right, and joining them costs nothing.
    scope: mil
    before: common::const_elimination
    ops: [mil.concat]
    let:
      has_two_constants_first: >-
        any(a.constant and b.constant and not c.constant for a, b, c in zip(values, values[1:], values[2:]))
    when: >-
      result.dtype in FLOATS and not interleave.value and all(t.known or not t.constant for t in values)
      and has_two_constants_first
    verdict: repair
    reason: its neighbouring constants are joined into one, since several were measured to shift rows on the Neural Engine
    replace: stock(values=join_constants(values, axis.value))
    evidence:
      - grade: measured
        source: https://github.com/oilst/dinov3-mlx/blob/2c479b6c921681631ae74687093d99820093d054/docs/adr/0016-neural-engine-embeddings-with-one-constant-prefix-and-a-concat-guard.md
        note: 13 of 15 vision transformers were wrong, and none with the class and register tokens joined.
    examples:
      - {call: "aten.cat([a, b, x], 1)", a: "const f32[1,1,4]", b: "const f32[1,2,4]", x: "f32[1,3,4]"}
      - {call: "mil.concat(values=[a, x, a], axis=1)", a: "const f32[1,1,4]", x: "f32[1,3,4]", fires: false}

  - id: quantized-product
    summary: a product between quantize ops was measured to use the wrong scale on the Neural Engine
    scope: mil
    before: saving
    match: mil.quantize(input=(operand := mil.dequantize(scale=operand_scale)) * _)
    through: [mil.cast]
    when: >-
      not operand.constant and scale.low > 0 and node.compute_units in ['all', 'cpu_and_ne']
      and distinct([scale.low, scale.high, operand_scale.low, operand_scale.high]) != [scale.low]
    verdict: repair
    reason: the product is clipped to the range of its quantize op, which was measured to keep its scale right
    replace: stock(input=clip_to_codes(input, scale, zero_point, result.dtype))
    evidence:
      - grade: measured
        source: https://github.com/cadamcat/llms-on-apple-neural-engine/blob/2159b565c825e48daa7a46b8b6ac227761d5eecc/findings/coreai-qdq-multiply-scale/README.md
        note: It gave 2, 4 or 8 for 1 where the two scales differed, and 1 with the clip.
    examples:
      - call: >-
          mil.quantize(input=a * mil.dequantize(input=mil.quantize(input=b, scale=0.0625, output_dtype='int8'), scale=0.0625),
          scale=0.25, output_dtype='int8')
        a: f32[2,4]
        b: f32[2,4]
      - call: >-
          mil.quantize(input=a * mil.dequantize(input=mil.quantize(input=b, scale=0.25, output_dtype='int8'), scale=0.25),
          scale=0.25, output_dtype='int8')
        a: f32[2,4]
        b: f32[2,4]
        fires: false

  - id: run-time-conv-weight
    summary: coremltools' tests mark a convolution whose weight is not a constant as failing on the GPU
    scope: mil
    before: saving
    ops: [mil.conv]
    when: not weight.constant and node.compute_units in ['all', 'cpu_and_gpu']
    verdict: repair
    reason: its delegate's compute units leave out the GPU, where a convolution with a run-time weight is reported to fail
    help: To keep the GPU, scale the input or the result in place of the weight.
    avoids: gpu
    evidence:
      - grade: reported
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/coremltools/converters/mil/mil/ops/tests/iOS14/test_conv.py
        note: An expected failure in a test, which may be stale.
    examples:
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,2,5]", w: "f32[3,2,3]"}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,2,5]", w: "const f32[3,2,3]", fires: false}

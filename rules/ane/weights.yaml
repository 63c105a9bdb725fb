# yaml-language-server: $schema=../../schema/rules.schema.json
# Compressed weights on the Neural Engine.
format: 3
rules:
  - id: ane-blockwise-conv
    summary: a convolution is not eligible when its weight has scales by block, or along the input channels
    scope: mil
    ops: [mil.conv]
    when: >-
      weight.scaled_by_block or weight.constant and weight.producer.op == 'mil.constexpr_blockwise_shift_scale'
      and argument(weight.producer, 'scale').shape[1] > 1
    verdict: not_ane
    reason: its weight does not have one scale for each output channel
    help: Quantize with one scale for each output channel, as int4-by-channel and int8 do, or use a palette.
    evidence:
      - grade: measured
        source: https://github.com/cadamcat/llms-on-apple-neural-engine/blob/2159b565c825e48daa7a46b8b6ac227761d5eecc/findings/coreml-grouped-scale-cpu/README.md
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/docs-guides/source/opt-quantization-perf.md
    examples:
      - {call: "mil.conv(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4,2,2]", w: "const i8[2,4,1,1]", s: "const f16[2,2,1,1]"}
      - {call: "mil.conv(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4,2,2]", w: "const i8[2,4,1,1]", s: "const f16[2,1,1,1]", fires: false}

  - id: ane-blockwise-linear
    summary: a product is not eligible when its weight has scales by block
    why: This was measured for convolutions. Apple and ExecuTorch advise scales by channel for any weight.
    scope: mil
    ops: [mil.linear, mil.matmul, mil.einsum, mil.conv_transpose]
    when: any(t.scaled_by_block for t in inputs)
    verdict: not_ane
    reason: its weight has scales by block, which kept convolutions off the Neural Engine
    help: Quantize with one scale for each output channel, as int4-by-channel and int8 do, or use a palette.
    evidence:
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/docs-guides/source/opt-quantization-perf.md
      - grade: documented
        source: https://github.com/pytorch/executorch/blob/cff6f4dd32e630945b7188512c1f2b4f102b05ad/examples/apple/coreml/llama/readme.md
    examples:
      - {call: "mil.linear(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4]", w: "const i8[2,4]", s: "const f16[2,2]"}
      - {call: &transposed "mil.matmul(x=x, y=mil.transpose(x=mil.constexpr_blockwise_shift_scale(data=w, scale=s), perm=[1, 0]))", x: "f16[1,4]", w: "const i8[2,4]", s: "const f16[2,2]"}
      - {call: *transposed, x: "f16[1,4]", w: "const i8[2,4]", s: "const f16[2,1]", fires: false}
      - {call: "mil.linear(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4]", w: "const i8[2,4]", s: "const f16[2,1]", fires: false}

  - id: ane-vector-palette
    summary: a vector palette is eligible only as one small table along the output channels
    scope: mil
    match:
      - mil.conv(weight=mil.constexpr_lut_to_dense(lut=lut, vector_axis=vector_axis))
      - mil.linear(weight=mil.constexpr_lut_to_dense(lut=lut, vector_axis=vector_axis))
    applies: {ios: ">=18"}
    when: >-
      lut.shape[-1] > 1
      and (lut.shape[-1] > 16 or lut.shape[-1] * lut.shape[-2] > 256 or prod(lut.shape[:-2]) > 1
      or vector_axis.value % weight.rank != 0)
    verdict: not_ane
    reason: >-
      the palette has shape {lut.shape}; an M6 accepted one table of at most 256 values, in vectors of at most 16 along
      the output channels
    evidence:
      - grade: measured
        source: https://github.com/Anemll/anemll-forge/blob/117ded62a79806fa96554b5a34eb2d5c055b15eb/docs/history/VECTOR_LUT_README.md
    examples:
      - {call: "mil.conv(x=x, weight=mil.constexpr_lut_to_dense(indices=i, lut=t, vector_axis=0))", x: "f16[1,4,2,2]", i: "const u8[2,4,1,1]", t: "const f16[1,1,1,1,256,2]"}
      - {call: "mil.conv(x=x, weight=mil.constexpr_lut_to_dense(indices=i, lut=t))", x: "f16[1,4,2,2]", i: "const u8[2,4,1,1]", t: "const f16[1,1,1,1,256,1]", fires: false}

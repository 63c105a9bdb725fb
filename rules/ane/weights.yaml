# yaml-language-server: $schema=../../schema/rules.schema.json
# Compressed weights on the Neural Engine.
format: 2
rules:
  - id: ane-blockwise-conv
    summary: a convolution is not eligible when its weight's scales vary along the input channels
    scope: mil
    match: mil.conv(weight=mil.constexpr_blockwise_shift_scale(scale=scale))
    when: scale.shape[1] > 1
    verdict: not_ane
    reason: its weight has {scale.shape[1]} scales for each output channel
    help: Quantize with one scale for each output channel.
    evidence:
      - grade: measured
        source: https://github.com/cadamcat/llms-on-apple-neural-engine/blob/2159b565c825e48daa7a46b8b6ac227761d5eecc/findings/coreml-grouped-scale-cpu/README.md
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/docs-guides/source/opt-quantization-perf.md
    examples:
      - {call: "mil.conv(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4,2,2]", w: "const i8[2,4,1,1]", s: "const f16[2,2,1,1]"}
      - {call: "mil.conv(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4,2,2]", w: "const i8[2,4,1,1]", s: "const f16[2,1,1,1]", fires: false}

  - id: ane-blockwise-linear
    summary: blockwise scales kept a convolution off the Neural Engine, and Apple advises per-channel scales for it
    scope: mil
    match: mil.linear(weight=mil.constexpr_blockwise_shift_scale(scale=scale))
    when: scale.shape[1] > 1
    verdict: warn
    reason: >-
      its weight has {scale.shape[1]} scales for each output channel; this was measured for convolutions, not for linear
    help: Quantize with one scale for each output channel.
    evidence:
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/docs-guides/source/opt-quantization-perf.md
    examples:
      - {call: "mil.linear(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s))", x: "f16[1,4]", w: "const i8[2,4]", s: "const f16[2,2]"}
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

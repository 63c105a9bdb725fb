# yaml-language-server: $schema=../../schema/rules.schema.json
# Hangs and crashes that rest on one report each. Their triggers are not known, so these rules only warn, and cover no
# more than the reported model. They come after the other device rules, which may take the Neural Engine out.
format: 3
let:
  may_load_on_neural_engine: node.compute_units in ['all', 'cpu_and_ne'] and result.dtype == 'float16'
  is_long_strided_conv: >-
    may_load_on_neural_engine and x.rank == 3 and strides.values == [6] and 18001 <= largest(x.shape[2]) < inf
  reads_palette_beside_state: >-
    node.states > 0 and may_load_on_neural_engine and any(t.palette_bits == 4 for t in inputs)
rules:
  - id: long-strided-conv
    summary: a model with a 1-D convolution at a stride of 6 over 18,001 samples is reported never to finish loading
    why: >-
      The same model loads at float32, and with the compute units cpu_and_gpu. Another report has 2-D convolutions that
      hang at strides of 5 and 7 but not 6. This rule leaves those out, since an M4 compiled one with a stride of 5.
    scope: mil
    before: saving
    ops: [mil.conv]
    when: is_long_strided_conv
    verdict: warn
    reason: &hangs >-
      it has a stride of 6 over {largest(x.shape[2])} samples; in one report, loading such a model for the Neural Engine
      never ended
    converted: {ops: [mil.conv], when: is_long_strided_conv, reason: *hangs}
    help: Load the model on a device before you ship it. If that hangs, lower with --compute-units cpu_and_gpu.
    evidence:
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2660"}
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2473", note: The 2-D convolutions.}
    examples:
      - {call: &six "mil.conv(x=x, weight=w, strides=[6])", x: "f16[1,2,18001]", w: "const f16[2,2,12]"}
      - {call: *six, x: "f16[1,2,16000]", w: "const f16[2,2,12]", fires: false}
      - {call: *six, x: "f32[1,2,18001]", w: "const f32[2,2,12]", fires: false}
      - {call: "mil.conv(x=x, weight=w, strides=[5])", x: "f16[1,1,18001]", w: "const f16[2,1,10]", fires: false}
      - {call: "aten.conv1d(x, w, None, [6])", x: "f32[1,2,18001]", w: "const f32[2,2,12]", precision: fp16, compute_units: cpu_and_gpu, fires: false}

  - id: palette-with-state
    summary: a model with state and 4-bit palettes is reported to crash on the Neural Engine after 100 to 200 calls
    why: The same model did not crash when coremltools 8.3 had built it.
    scope: mil
    before: saving
    ops: [MIL_SUMS_OVER_ROWS, MIL_CONVOLUTIONS]
    applies: {ios: ">=18", coremltools: ">=9.0"}
    when: reads_palette_beside_state
    verdict: warn
    reason: &crashes >-
      its weight has a 4-bit palette and the model has state; in one report, such a model crashed on the Neural Engine
      after 100 to 200 calls
    converted: {ops: [MIL_SUMS_OVER_ROWS, MIL_CONVOLUTIONS], when: reads_palette_beside_state, reason: *crashes}
    help: >-
      Run several hundred calls on a device before you ship it. If it crashes, use another format, such as
      int4-by-channel, or keep the buffers in the program with take_over_mutable_buffer=False.
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/issues/2716"}]
    examples:
      - call: aten.linear(aten.add_(s, x), quant.dequantize_codebook(c, t, 4, [-1, -1]))
        s: state f32[1,32] = 0.0
        x: f32[1,32]
        c: const i32[2,32] = 1
        t: const f32[1,1,16,1]
        precision: fp16
      - call: aten.linear(aten.add_(s, x), quant.dequantize_codebook(c, t, 2, [-1, -1]))
        s: state f32[1,32] = 0.0
        x: f32[1,32]
        c: const i32[2,32] = 1
        t: const f32[1,1,4,1]
        precision: fp16
        fires: false
      - call: aten.linear(x, quant.dequantize_codebook(c, t, 4, [-1, -1]))
        x: f32[1,32]
        c: const i32[2,32] = 1
        t: const f32[1,1,16,1]
        precision: fp16
        fires: false

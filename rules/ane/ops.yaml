# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that the Neural Engine does or does not have.
format: 1
rules:
  - id: ane-eligible-op
    summary: Core ML's compute plan has listed this op as supported on the Neural Engine
    why: Any other rule's not_ane outweighs this one.
    scope: mil
    ops: [mil.conv, mil.linear, mil.matmul, mil.add, mil.sub, mil.mul, mil.floor_div, mil.rsqrt, mil.relu, mil.silu,
          mil.sigmoid, mil.softmax, mil.layer_norm, mil.reduce_mean, mil.avg_pool, mil.pad, mil.reshape, mil.transpose,
          mil.expand_dims, mil.squeeze, mil.slice_by_index, mil.split, mil.concat, mil.tile, mil.fill_like,
          mil.scaled_dot_product_attention, mil.select, mil.logical_not, mil.cast, mil.equal, mil.not_equal, mil.less,
          mil.less_equal, mil.greater, mil.greater_equal]
    when: all(t.constant or t.dtype in ['float16', 'bool'] for t in inputs + results)
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/moorbrook/parakeet-rs/blob/1b8d177df05681bb892854cae6b530c4a53550fd/docs/asr/COMPUTE_PLAN.md
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/e9cc862e481a138fb68d62da0d24d565d86ce47d/models/computer-use/cua-s1-forms/coreml/reports/ane-gather-profile.json
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ane4-ffn-s1-battery.json
      - grade: measured
        source: https://github.com/freedomtan/coreml_modelc_profling/blob/502bfb59f085b0bc489bfef208aa5bf7c324e929/without_compute_plan_2.csv
      - grade: measured
        source: https://github.com/vx-lang/Vx/issues/437
    examples:
      - {call: "aten.linear(x, w)", x: "f32[1,8]", w: "const f32[2,8]"}
      - {call: "aten.erf(x)", x: "f32[4]", fires: false}

  - id: ane-unsupported-op
    summary: Core ML's compute plan has listed this op as not supported on the Neural Engine
    scope: mil
    ops: [mil.lstm, mil.logical_and, mil.cumsum]
    verdict: not_ane
    reason: "{node.op} was not supported when it was measured, on an M3 Max or an M5 Pro"
    help: Multiply masks as floats, write a short cumsum as a matmul, or unroll the LSTM.
    evidence:
      - grade: measured
        source: https://github.com/moorbrook/parakeet-rs/blob/1b8d177df05681bb892854cae6b530c4a53550fd/docs/asr/COMPUTE_PLAN.md
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ane1-s1-battery.json
    examples:
      - {call: "aten.cumsum(x, 1)", x: "f32[1,64]"}
      - {call: "aten.sum(x, [1])", x: "f32[1,64]", fires: false}

  - id: ane-scatter
    summary: the Neural Engine has no scatter
    scope: mil
    ops: [mil.scatter, mil.scatter_nd, mil.scatter_along_axis]
    verdict: not_ane
    help: Write to a slice where the positions are a run.
    evidence:
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/coremltools/converters/mil/frontend/torch/ops.py#L9103
    examples:
      - {call: "aten.index_put(x, [i], v)", x: "f32[4]", i: [0, 2], v: "f32[2]"}
      - {call: "aten.slice_scatter(x, v, 0, 0, 2)", x: "f32[4]", v: "f32[2]", fires: false}

  - id: ane-sin
    summary: older Neural Engines have no sin
    scope: mil
    ops: [mil.sin]
    verdict: not_ane
    reason: sin was not supported on an M2; it compiled on an M5, and the chips between were not measured
    help: Store the sines in a table, or compute them before the model.
    evidence:
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/eaf3610c076e9b225e13fba79a0ec4c3779ae9e6/models/tts/magpie/coreml/nanocodec_experiments/results/PHASE_A.md
    examples:
      - {call: "mil.sin(x=x)", x: "f16[4]"}
      - {call: "mil.sigmoid(x=x)", x: "f16[4]", fires: false}

  - id: ane-private-api-failure
    summary: this op failed to compile through the private API, which can differ from Core ML
    scope: mil
    ops: [mil.logical_or, mil.logical_xor, mil.mod, mil.reduce_prod, mil.tan, mil.asin, mil.acos, mil.sinh, mil.cosh,
          mil.gru, mil.rnn, mil.atanh, mil.one_hot, mil.non_zero, mil.band_part, mil.reverse_sequence, mil.shape,
          mil.sliding_windows, mil.argsort, mil.random_normal, mil.random_bernoulli, mil.random_categorical, mil.cond,
          mil.while_loop]
    verdict: warn
    reason: "{node.op} failed to compile through the private API on an M5; Core ML's own verdict is not known"
    evidence:
      - grade: measured
        source: https://github.com/jafreck/ironmill/blob/3bc32cd15baabc834cfe937821b1e1962c772d09/docs/design/ane-op-support-matrix.md
      - grade: measured
        source: https://github.com/sbryngelson/ane-guide/blob/9eb1afe95cdc766d7bec4d1d02d4918ef6268ece/appendices/a-op-device-matrix.md
    examples:
      - {call: "mil.tan(x=x)", x: "f16[4]"}
      - {call: "mil.tanh(x=x)", x: "f16[4]", fires: false}

  - id: ane-seen-on-cpu
    summary: Core ML placed this op on the CPU in every report found, though none says that it must
    scope: mil
    ops: [mil.reduce_argmax, mil.topk]
    when: node.op == 'mil.reduce_argmax' or len(results) > 1 and (len(results[1].users) > 0 or results[1].is_output)
    verdict: warn
    evidence:
      - grade: measured
        source: https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/EXPERIMENTS.md
      - grade: measured
        source: https://github.com/roboflow/rf-detr/pull/1495
    examples:
      - {call: "aten.topk(x, 2)", x: "f32[8]"}
      - {call: "aten.topk(x, 2)[0]", x: "f32[8]", fires: false}

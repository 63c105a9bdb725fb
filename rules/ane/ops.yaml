# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that the Neural Engine supports.
format: 3
rules:
  - id: ane-eligible-op
    summary: Core ML's compute plan has listed this op as supported on the Neural Engine
    why: A not_ane verdict from any other rule takes precedence over this rule.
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
      - {call: "aten.tan(x)", x: "f32[4]", fires: false}

  - id: ane-eligible-op-m4
    summary: an M4's compute plan listed this op as supported on the Neural Engine
    why: Earlier chips are assumed to support it too, since no compute plan says otherwise.
    scope: mil
    ops: [mil.abs, mil.atan, mil.ceil, mil.clip, mil.erf, mil.exp, mil.exp2, mil.floor, mil.inverse, mil.log, mil.round,
          mil.sign, mil.sqrt, mil.square, mil.tanh, mil.maximum, mil.minimum, mil.pow, mil.real_div, mil.logical_and,
          mil.elu, mil.gelu, mil.leaky_relu, mil.linear_activation, mil.relu6, mil.scaled_tanh, mil.sigmoid_hard,
          mil.softplus, mil.softsign, mil.thresholded_relu,
          mil.conv_transpose, mil.max_pool, mil.l2_pool,
          mil.batch_norm, mil.instance_norm, mil.l2_norm, mil.local_response_norm,
          mil.reduce_l1_norm, mil.reduce_l2_norm, mil.reduce_log_sum, mil.reduce_log_sum_exp, mil.reduce_max,
          mil.reduce_min, mil.reduce_sum, mil.reduce_sum_square,
          mil.batch_to_space, mil.space_to_batch, mil.depth_to_space, mil.space_to_depth, mil.pixel_shuffle,
          mil.pixel_unshuffle, mil.reverse, mil.slice_by_size, mil.stack,
          mil.resize, mil.resize_bilinear, mil.resize_nearest_neighbor, mil.upsample_bilinear,
          mil.upsample_nearest_neighbor]
    when: all(t.constant or t.dtype in ['float16', 'bool'] for t in inputs + results)
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.gelu(x=x)", x: "f16[4]"}
      - {call: "mil.pow(x=x, y=x)", x: "i32[4]", fires: false}

  - id: ane-eligible-op-recent
    summary: an M4's compute plan listed this op as supported, which early chips are said to lack
    scope: mil
    ops: [mil.sin, mil.cos, mil.topk, mil.affine, mil.resample]
    applies: {chip: ">=M4"}
    when: x.dtype == 'float16'
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
      - grade: reported
        source: https://github.com/sbryngelson/ane-guide/blob/9eb1afe95cdc766d7bec4d1d02d4918ef6268ece/appendices/a-op-device-matrix.md
    examples:
      - {call: "mil.cos(x=x)", x: "f16[4]"}
      - {call: "mil.cos(x=x)", x: "f16[4]", chip: M3, fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Passes that cancel transposes, stacks and reshapes.
format: 3
groups:
  # reduce_transposes moves a transpose across these, looking for another transpose that cancels it.
  MIL_TRANSPOSABLE: [MIL_SUMS, MIL_SCALINGS, MIL_REDUCTIONS, mil.maximum, mil.minimum, mil.concat, mil.split, mil.pad,
    mil.relu, mil.log, mil.relu6, mil.abs, mil.acos, mil.asin, mil.atan, mil.atanh, mil.ceil, mil.clip, mil.cos, mil.cosh,
    mil.erf, mil.exp, mil.exp2, mil.floor, mil.identity, mil.logical_not, mil.round, mil.rsqrt, mil.sign, mil.sin, mil.sinh,
    mil.sqrt, mil.square, mil.pow, mil.tan, mil.tanh, mil.threshold, mil.clamped_relu, mil.elu, mil.gelu, mil.leaky_relu,
    mil.linear_activation, mil.scaled_tanh, mil.sigmoid, mil.sigmoid_hard, mil.softplus, mil.softplus_parametric,
    mil.softsign, mil.thresholded_relu]
rules:
  - id: stack-split-fusion
    summary: the pass that cancels a stack against a split crashes unless every piece is only squeezed
    scope: mil
    before: common::fuse_stack_split
    match: mil.split(x=mil.stack(values=stacked, axis=stack_axis))
    when: >-
      len(results) == len(stacked) and axis.value % x.rank == stack_axis.value % x.rank
      and not any(piece.is_output for piece in results)
      and any([user.op for user in piece.users] != ['mil.squeeze'] for piece in results)
    verdict: repair
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cos(aten.split_with_sizes(aten.stack([x, y], 1), [1, 1], 1)[1])", x: "f32[2,3]", y: "f32[2,3]"}
      - {call: "aten.cos(aten.split_with_sizes(aten.stack([x, y], 1), [1, 1], 0)[1])", x: "f32[2,3]", y: "f32[2,3]", fires: false}

  - id: transposes-across-pow
    summary: transposes are cancelled across pow as if it had one operand
    scope: mil
    before: common::reduce_transposes
    ops: [mil.pow]
    when: >-
      x.numel != 1 and y.numel != 1
      and any(source.op == 'mil.transpose' for t in [x, y] for source in upstream(t, MIL_TRANSPOSABLE))
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/3dd659666190a770125d325d3941989cd5d2f9a1"}]
    examples:
      - {call: "aten.permute(aten.pow(aten.permute(x, [1, 0]), e), [1, 0])", x: [[1.5, 2.0], [3.0, 2.5]], e: "const f32[2] = [1.0, 3.0]"}
      - {call: "aten.permute(aten.pow(aten.permute(x, [1, 0]), e), [1, 0])", x: "f32[2,2]", e: "const f32[] = 3.0", fires: false}
      - {call: "aten.pow(x, e)", x: [[1.5, 2.0], [3.0, 2.5]], e: "const f32[2] = [1.0, 3.0]", fires: false}

  - id: transposed-full-reduction
    summary: the pass that cancels transposes crashes on a reduction that names no axes
    scope: mil
    before: common::reduce_transposes
    ops: [MIL_REDUCTIONS]
    when: axes is None and any(source.op == 'mil.transpose' for source in upstream(x, MIL_TRANSPOSABLE))
    verdict: repair
    reason: the reduction is given explicit axes
    replace: stock(axes=range(x.rank))
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mean(aten.relu(aten.permute(x, [0, 2, 1])))", x: "f32[2,3,4]"}
      - call: >-
          [[mil.reduce_l1_norm(x=t), mil.reduce_l2_norm(x=t), mil.reduce_max(x=t), mil.reduce_log_sum(x=t),
          mil.reduce_log_sum_exp(x=t), mil.reduce_min(x=t), mil.reduce_prod(x=t), mil.reduce_sum(x=t),
          mil.reduce_sum_square(x=t)] for t in [mil.transpose(x=x, perm=[1, 0])]]
        x: [[0.5, 1.0, 1.5], [2.0, 0.25, 0.75]]
      - {call: "aten.mean(x)", x: "f32[2,3,4]", fires: false}

  - id: requantized-reshape
    summary: a reshape between dequantize and quantize is done on the integers, even when the two scales differ
    scope: mil
    before: common::int_op_canonicalization
    match: mil.quantize(input=mil.reshape(x=mil.dequantize(input=integers, scale=old_scale, zero_point=old_zero)))
    through: [mil.reshape]
    let:
      zeros: "[0 if zero is None else zero.value for zero in [old_zero, zero_point]]"
    when: old_scale.values != scale.values or zeros[0] != zeros[1] or integers.dtype != result.dtype
    verdict: repair
    evidence: [{grade: reproduced}]
    examples:
      - call: >-
          quantized_decomposed.dequantize_per_tensor(quantized_decomposed.quantize_per_tensor(aten.view(
          quantized_decomposed.dequantize_per_tensor(quantized_decomposed.quantize_per_tensor(x, 0.5, 0, -128, 127, 'int8'),
          0.5, 0, -128, 127, 'int8'), [4]), 0.25, 0, -128, 127, 'int8'), 0.25, 0, -128, 127, 'int8')
        x: [[1.0, 2.0], [-3.0, 0.5]]
      - call: >-
          quantized_decomposed.dequantize_per_tensor(quantized_decomposed.quantize_per_tensor(aten.view(
          quantized_decomposed.dequantize_per_tensor(quantized_decomposed.quantize_per_tensor(x, 0.5, 0, -128, 127, 'int8'),
          0.5, 0, -128, 127, 'int8'), [4]), 0.5, 0, -128, 127, 'int8'), 0.5, 0, -128, 127, 'int8')
        x: [[1.0, 2.0], [-3.0, 0.5]]
        fires: false

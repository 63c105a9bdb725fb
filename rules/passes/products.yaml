# yaml-language-server: $schema=../../schema/rules.schema.json
# Passes that fold a constant into a matrix product or a sum.
format: 3
rules:
  - id: matmul-bias-fusion
    summary: >-
      a constant added to or subtracted from a matmul is fused in as a bias with the wrong sign or along the wrong axis
    scope: mil
    before: common::fuse_matmul_weight_bias
    match:
      - MIL_SUMS(x=(product := mil.matmul(x=left, y=right)), y=bias)
      - MIL_SUMS(x=bias, y=(product := mil.matmul(x=left, y=right)))
    let:
      weight: left if left.known else right
    when: >-
      bias.known and weight.known and weight.rank == 2 and bias.rank > 0 and bias.numel == bias.shape[-1]
      and len(product.users) == 1
    cases:
      subtracted:
        when: node.op == 'mil.sub' and x.known
        reason: constant - x @ W would be fused as x @ W - constant
      weight-first:
        when: left.known
        reason: in W @ x + constant, the constant would be added along the wrong axis
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2801"}]
    examples:
      - {call: "aten.sub(b, aten.matmul(x, w))", x: "f32[1,2,2,3]", w: "const f32[3,4]", b: "const f32[4]", fires: subtracted}
      - {call: "aten.sub(b, aten.mul(aten.matmul(x, w), 1.0))", x: "f32[1,2,2,3]", w: "const f32[3,4]", b: "const f32[4]", fires: subtracted}
      - {call: "aten.add(aten.matmul(w, x), b)", x: "f32[3,3]", w: "const f32[3,3]", b: "const f32[3]", fires: weight-first}
      - {call: "aten.sub(aten.matmul(x, w), b)", x: "f32[1,2,2,3]", w: "const f32[3,4]", b: "const f32[4]", fires: false, near: [subtracted, weight-first]}

  - id: bias-adds-axes
    summary: a constant of higher rank is fused into the op before it, which drops the axes that broadcasting added
    scope: mil
    when: constant.known and computed.rank < result.rank and len(computed.users) == 1
    cases:
      sum:
        before: common::fuse_reduce_mean
        match: [(computed := mil.reduce_sum()) * constant, (computed := mil.reduce_sum()) / constant]
        when: constant.numel == 1
      product:
        before: [common::fuse_matmul_weight_bias, common::fuse_linear_bias]
        match:
          - MIL_SUMS(x=(computed := mil.matmul() | mil.linear()), y=constant)
          - MIL_SUMS(x=constant, y=(computed := mil.matmul() | mil.linear()))
        when: constant.numel == constant.shape[-1]
    through: [MIL_SUMS]
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/1fde23c947ad61d4c8fdba3e65348dab18e299c2"}]
    examples:
      - {call: "aten.mul(aten.sum(x, [1]), s)", x: "f32[3,4]", s: "const f32[1,1,1] = 0.25", fires: sum}
      - {call: "aten.add(aten.linear(x, w), b)", x: "f32[2,3]", w: "const f32[4,3]", b: "const f32[1,1,4]", fires: product}
      - {call: "aten.mul(aten.sum(x, [1]), s)", x: "f32[3,4]", s: "const f32[1] = 0.25", fires: false, near: sum}
      - {call: "aten.add(aten.linear(x, w), b)", x: "f32[2,3]", w: "const f32[4,3]", b: "const f32[1,4]", fires: false, near: product}

  - id: scalar-bias-fusion
    summary: the pass that folds a bias into a linear layer crashes on a scalar, when the layer has one output
    scope: mil
    before: common::fuse_linear_bias
    match:
      - MIL_SUMS(x=(layer := mil.linear()), y=number)
      - MIL_SUMS(x=number, y=(layer := mil.linear()))
    through: [MIL_SUMS]
    when: number.known and number.rank == 0 and layer.shape[-1] == 1 and len(layer.users) == 1
    verdict: repair
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(aten.linear(x, w), 1.0)", x: "f32[3,4]", w: "const f32[1,4]"}
      - {call: "aten.add(aten.linear(x, w), 1.0)", x: "f32[3,4]", w: "const f32[2,4]", fires: false}

  - id: almost-mean-fusion
    summary: a sum scaled by nearly one over its count is fused into a mean
    scope: mil
    before: common::fuse_reduce_mean
    match: [(total := mil.reduce_sum(x=summed)) * scale, (total := mil.reduce_sum(x=summed)) / scale]
    let:
      factor: scale.value if node.op == 'mil.mul' else 1 / scale.value
      axes: argument(total.producer, 'axes')
      reduced: prod([summed.shape[axis] for axis in axes.values])
    when: >-
      scale.known and scale.numel == 1 and scale.value != 0 and axes is not None and static(reduced)
      and abs(factor - 1 / reduced) < 1.1e-6 and abs(factor * reduced - 1) > 1e-6
    verdict: repair
    reason: a sum of {reduced} values times {factor} would become their mean
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.div(aten.clone(aten.sum(x, [0])), 19700.0)", x: "f32[20000]"}
      - {call: "aten.div(aten.sum(x, [0]), 2000.0)", x: "f32[2000]", fires: false}

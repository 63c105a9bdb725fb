# yaml-language-server: $schema=../../schema/rules.schema.json
# Passes that fold a scale or a shift into a convolution or a batch norm.
format: 3
rules:
  - id: conv-scale-fusion
    summary: a constant after a convolution is folded into its weights wrongly
    scope: mil
    # Each of these passes folds a chain of ops, one op at a time.
    through: [MIL_SCALINGS, MIL_SUMS, mil.batch_norm]
    let:
      is_grouped: argument(conv.producer, 'groups').value > 1
    when: constant.known and len(conv.users) == 1
    cases:
      divided:
        before: common::fuse_conv_scale
        match: constant / (conv := MIL_CONVOLUTIONS())
        reason: constant / conv(x) would be folded as conv(x) / constant
      transposed:
        before: [common::fuse_conv_scale, common::fuse_conv_bias, common::fuse_conv_batchnorm]
        match:
          - (conv := mil.conv_transpose()) * constant
          - (conv := mil.conv_transpose()) / constant
          - (conv := mil.conv_transpose()) + constant
          - (conv := mil.conv_transpose()) - constant
          - mil.batch_norm(x=(conv := mil.conv_transpose()), mean=constant)
        when: conv.rank == 5 or is_grouped
        reason: the weights of a grouped or 3-D transposed convolution would be scaled in the wrong order
      shared:
        before: common::fuse_conv_bias
        match: (conv := MIL_CONVOLUTIONS()) - constant
        when: constant.rank > 0 and len(constant.users) > 1
        reason: the constant would be negated in place, which changes it for its other users too
      widened:
        before: common::fuse_conv_bias
        match:
          - ((conv := MIL_CONVOLUTIONS()) | (conv := mil.transpose(x=MIL_CONVOLUTIONS()))) + constant
          - ((conv := MIL_CONVOLUTIONS()) | (conv := mil.transpose(x=MIL_CONVOLUTIONS()))) - constant
          - constant - (conv := mil.transpose(x=MIL_CONVOLUTIONS()))
        when: result.rank > conv.rank or any(a == 1 and b != 1 for a, b in zip(conv.shape, result.shape) if static([a, b]))
        reason: the constant has more axes or channels than the convolution, and would be folded into its bias
      computed-weight:
        before: common::fuse_conv_bias
        match:
          - mil.transpose(x=(conv := MIL_CONVOLUTIONS(weight=weight))) + constant
          - mil.transpose(x=(conv := MIL_CONVOLUTIONS(weight=weight))) - constant
          - constant - mil.transpose(x=(conv := MIL_CONVOLUTIONS(weight=weight)))
        when: not weight.known
        reason: the pass would read the values of a weight that is compressed or computed
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/b30cd8954e53d05a33c401928e53e72128242680"}]
    examples:
      - {call: "aten.div(c, aten.conv2d(x, w))", x: "f32[1,2,3,3] = 2.0", w: "const f32[2,2,1,1] = 1.5", c: "const f32[1,2,1,1]", fires: divided}
      - {call: "aten.reciprocal(aten.add(aten.conv2d(x, w), 20.0))", x: "f32[1,2,3,3]", w: "const f32[2,2,1,1]", fires: divided}
      - call: aten.mul(aten.conv_transpose2d(x, w, None, [1, 1], [0, 0], [0, 0], 2), c)
        x: f32[1,4,3,3]
        w: const f32[4,3,1,1]
        c: const f32[1,6,1,1]
        fires: transposed
      - {call: "aten.mul(aten.relu(aten.sub(aten.conv2d(x, w), c)), c)", x: "f32[1,2,3,3]", w: "const f32[2,2,1,1]", c: "const f32[1,2,1,1]", fires: shared}
      - {call: "aten.sub(aten.conv2d(x, w), c)", x: "f32[1,2,3,3]", w: "const f32[1,2,1,1]", c: "const f32[3,1,1]", fires: widened}
      - call: aten.add(aten.permute(aten.conv2d(x, w), [0, 2, 3, 1]), c)
        x: f32[1,2,3,3]
        w: const f32[2,2,1,1]
        c: const f32[1,1,1,1,2]
        fires: widened
      - {call: "aten.add(aten.permute(aten.conv2d(x, w), [0, 2, 3, 1]), c)", x: "f32[1,2,3,3]", w: "f32[2,2,1,1]", c: "const f32[2]", fires: computed-weight}
      - call: "[aten.div(aten.cos(x), aten.conv2d(x, w)), aten.mul(aten.conv_transpose2d(x, w), c)]"
        x: f32[1,2,3,3]
        w: const f32[2,2,1,1]
        c: const f32[1,2,1,1]
        fires: false
        near: [divided, transposed]
      - {call: "aten.sub(aten.conv2d(x, w), c)", x: "f32[1,2,3,3]", w: "const f32[2,2,1,1]", c: "const f32[1,2,1,1]", fires: false, near: [shared, widened, computed-weight]}

  - id: scale-shift-fusion
    summary: a scale and a shift are fused into a batch norm even when they broadcast the channels
    scope: mil
    before: common::fuse_elementwise_to_batchnorm
    match: image * scale + shift
    let:
      per_channel: all(t.known and t.rank in [3, 4] and t.numel == t.shape[-3] for t in [scale, shift])
    when: >-
      image.rank == 4 and per_channel and scale.numel > 1
      and (shift.numel != scale.numel or static(image.shape[1]) and image.shape[1] != scale.numel)
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2020"}]
    examples:
      - {call: "aten.add(aten.mul(x, g), b)", x: "f32[1,1,4,4]", g: "const f32[1,5,1,1]", b: "const f32[1,5,1,1]"}
      - {call: "aten.add(aten.mul(x, g), b)", x: "f32[1,5,4,4]", g: "const f32[1,5,1,1]", b: "const f32[1,5,1,1]", fires: false}

  - id: scale-shift-epsilon
    summary: a scale and a shift are fused into a batch norm whose default epsilon changes the scale
    why: The scale is divided by sqrt(1 + 1e-5). That is below float16's rounding, and well above float32's.
    scope: mil
    applies: {precision: fp32}
    before: common::fuse_elementwise_to_batchnorm
    match: (scaled := image * scale) + shift
    when: >-
      image.rank == 4 and len(scaled.users) == 1 and scale.numel > 1
      and all(t.known and t.rank in [3, 4] and t.numel == t.shape[-3] for t in [scale, shift])
      and shift.numel == scale.numel and (not static(image.shape[1]) or image.shape[1] == scale.numel)
    verdict: repair
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(aten.mul(x, g), b)", x: "f32[1,2,1,1] = 1000.0", g: "const f32[2,1,1] = 2.0", b: "const f32[2,1,1] = -1999.0"}
      - {call: "aten.add(aten.mul(x, g), b)", x: "f32[1,2,3,3]", g: "const f32[3]", b: "const f32[3]", fires: false}

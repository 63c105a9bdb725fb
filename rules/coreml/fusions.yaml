# yaml-language-server: $schema=../../schema/rules.schema.json
# MIL passes that rewrite a correct program into a wrong one. Each is skipped where its pattern stands.
format: 1
rules:
  - id: matmul-bias-fusion
    summary: a constant beside a product is fused in as a bias with the wrong sign or along the wrong axis
    ops: [aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor, aten.addmm]
    let:
      constant: self if self.constant else other
      product: >-
        node if node.op == 'aten.addmm'
        else origin(other if self.constant else self,
        ['aten.view', 'aten.clone', 'aten.alias', 'aten.expand', 'aten._to_copy']).producer
      factors: product.args[-4:-2] if product.op == 'aten.addmm' else product.inputs
    when: >-
      (self.constant if other is None else self.constant != other.constant) and constant.rank > 0 and product is not None
      and product.op in ['aten.matmul', 'aten.mm', 'aten.bmm', 'aten.addmm', 'aten.einsum', 'aten.mv']
      and any(t.constant for t in factors)
    cases:
      subtracted:
        when: node.op == 'aten.sub' and self.constant or node.op == 'aten.rsub' and other.constant
        reason: constant - x @ W would be fused as x @ W - constant
      weight-first:
        when: factors[0].constant
        reason: in W @ x + constant, the constant would be added along the wrong axis
    verdict: repair
    passes: {skip: [common::fuse_matmul_weight_bias]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2801"}]
    examples:
      - {call: "aten.sub(b, aten.matmul(x, w))", x: "f32[1,2,2,3]", w: "const f32[3,4]", b: "const f32[4]", fires: subtracted}
      - {call: "aten.add(aten.matmul(w, x), b)", x: "f32[3,3]", w: "const f32[3,3]", b: "const f32[3]", fires: weight-first}
      - {call: "aten.sub(aten.matmul(x, w), b)", x: "f32[1,2,2,3]", w: "const f32[3,4]", b: "const f32[4]", fires: false, near: [subtracted, weight-first]}

  - id: bias-adds-axes
    summary: a constant of higher rank is fused into the op before it, which forgets the added axes
    ops: [aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor]
    let:
      computed: other if self.constant else self
    when: self.constant != other.constant and computed.rank < result.rank and computed.producer is not None
    cases:
      sum:
        when: node.op in ['aten.mul', 'aten.div'] and computed.producer.op == 'aten.sum'
        passes: {skip: [common::fuse_reduce_mean]}
      product:
        when: >-
          node.op in ['aten.add', 'aten.sub']
          and computed.producer.op in ['aten.linear', 'aten.matmul', 'aten.mm', 'aten.addmm', 'aten.convolution',
          'aten.conv1d', 'aten.conv2d', 'aten.conv3d']
        passes: {skip: [common::fuse_matmul_weight_bias, common::fuse_linear_bias, common::fuse_conv_bias]}
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/1fde23c947ad61d4c8fdba3e65348dab18e299c2"}]
    examples:
      - {call: "aten.mul(aten.sum(x, [1]), s)", x: "f32[3,4]", s: "const f32[1,1,1] = 0.25", fires: sum}
      - {call: "aten.add(aten.linear(x, w), b)", x: "f32[2,3]", w: "const f32[4,3]", b: "const f32[1,1,4]", fires: product}
      - {call: "aten.mul(aten.sum(x, [1]), s)", x: "f32[3,4]", s: "const f32[1] = 0.25", fires: false, near: sum}
      - {call: "aten.add(aten.linear(x, w), b)", x: "f32[2,3]", w: "const f32[4,3]", b: "const f32[1,4]", fires: false, near: product}

  - id: almost-mean-fusion
    summary: a sum scaled by nearly one over its count is fused into a mean
    ops: [aten.mul, aten.div.Tensor, aten.div.Scalar]
    let:
      total: self.producer
      count: total.inputs[0].numel / total.result.numel
      factor: other.low if node.op == 'aten.mul' else 1 / other.low
    when: >-
      other.constant and other.numel == 1 and total is not None and total.op == 'aten.sum' and static(count)
      and other.low != 0 and abs(factor - 1 / count) < 1.1e-6 and abs(factor * count - 1) > 1e-6
    verdict: repair
    reason: a sum of {count} values times {factor} would become their mean
    passes: {skip: [common::fuse_reduce_mean]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.div(aten.sum(x, [0]), 1999.0)", x: "f32[2000]"}
      - {call: "aten.div(aten.sum(x, [0]), 2000.0)", x: "f32[2000]", fires: false}

  - id: conv-scale-fusion
    summary: a constant after a convolution is folded into its weights wrongly
    ops: [aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor, aten._native_batch_norm_legit_no_training]
    let:
      constant: args[0] if args[0].constant else args[1]
      # A chain of constants is folded one after another.
      conv: >-
        origin(args[1] if args[0].constant else args[0], ['aten.clone', 'aten.alias', 'aten._to_copy', 'aten.add',
        'aten.sub', 'aten.mul', 'aten.div', 'aten.permute', 'aten._native_batch_norm_legit_no_training']).producer
      is_transposed: >-
        conv.op in ['aten.conv_transpose1d', 'aten.conv_transpose2d', 'aten.conv_transpose3d']
        or conv.op == 'aten.convolution' and conv.args[6]
    when: >-
      result.rank > 2 and args[1] is not None and args[0].constant != args[1].constant and conv is not None
      and conv.op in ['aten.convolution', 'aten.conv1d', 'aten.conv2d', 'aten.conv3d', 'aten.conv_transpose1d',
      'aten.conv_transpose2d', 'aten.conv_transpose3d']
    cases:
      divided:
        ops: [aten.div.Tensor]
        when: self.constant
        reason: constant / conv(x) would be folded as conv(x) / constant
        passes: {skip: [common::fuse_conv_scale]}
      transposed:
        when: is_transposed and (conv.result.rank == 5 or conv.args[1].shape[1] != conv.result.shape[1])
        reason: the weights of a grouped or 3-D transposed convolution would be scaled in the wrong order
        passes: {skip: [common::fuse_conv_scale, common::fuse_conv_bias, common::fuse_conv_batchnorm]}
      shared:
        ops: [aten.sub.Tensor]
        when: is_tensor(other) and other.constant and other.rank > 0 and len(other.users) > 1
        reason: the constant would be negated in place, for its other users too
        passes: {skip: [common::fuse_conv_bias]}
      widened:
        ops: [aten.add.Tensor, aten.sub.Tensor]
        when: result.shape != (other if self.constant else self).shape
        reason: the constant has more axes or channels than the convolution, and would be folded into its bias
        passes: {skip: [common::fuse_conv_bias]}
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/b30cd8954e53d05a33c401928e53e72128242680"}]
    examples:
      - {call: "aten.div(c, aten.conv2d(x, w))", x: "f32[1,2,3,3] = 2.0", w: "const f32[2,2,1,1] = 1.5", c: "const f32[1,2,1,1]", fires: divided}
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
      - {call: "aten.div(aten.conv2d(x, w), c)", x: "f32[1,2,3,3]", w: "const f32[2,2,1,1]", c: "const f32[1,2,1,1]", fires: false, near: [divided, transposed]}
      - {call: "aten.sub(aten.conv2d(x, w), c)", x: "f32[1,2,3,3]", w: "const f32[2,2,1,1]", c: "const f32[1,2,1,1]", fires: false, near: [shared, widened]}

  - id: stack-split-fusion
    summary: the pass that cancels a stack against a split crashes unless every piece is only squeezed
    ops: [aten.split_with_sizes, aten.split_with_sizes_copy, aten.split, aten.split_copy, aten.chunk, aten.unbind]
    let:
      stack: origin(self, ['aten.clone', 'aten.alias', 'aten._to_copy', 'aten.view']).producer
    when: >-
      stack is not None and stack.op == 'aten.stack' and len(results) == len(stack.args[0])
      and stack.args[1] % stack.result.rank == dim % self.rank
    verdict: repair
    passes: {skip: [common::fuse_stack_split]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cos(aten.split_with_sizes(aten.stack([x, y], 1), [1, 1], 1)[1])", x: "f32[2,3]", y: "f32[2,3]"}
      - {call: "aten.cos(aten.split_with_sizes(aten.stack([x, y], 1), [1, 1], 0)[1])", x: "f32[2,3]", y: "f32[2,3]", fires: false}

  - id: transposes-across-pow
    summary: transposes are cancelled across pow as if it had one operand
    ops: [aten.pow.Tensor_Tensor]
    when: result.rank > 1 and self.numel != 1 and exponent.numel != 1 and not (self.constant and exponent.constant)
    verdict: repair
    passes: {skip: [common::reduce_transposes]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/3dd659666190a770125d325d3941989cd5d2f9a1"}]
    examples:
      - {call: "aten.permute(aten.pow(aten.permute(x, [1, 0]), e), [1, 0])", x: [[1.5, 2.0], [3.0, 2.5]], e: "const f32[2] = [1.0, 3.0]"}
      - {call: "aten.permute(aten.pow(aten.permute(x, [1, 0]), e), [1, 0])", x: "f32[2,2]", e: "const f32[] = 3.0", fires: false}

  - id: scale-shift-fusion
    summary: a scale and a shift are fused into a batch norm even when they broadcast the channels
    ops: [aten.mul.Tensor, aten.div.Tensor]
    let:
      scale: self if self.constant else other
      computed: other if self.constant else self
    when: >-
      result.rank == 4 and self.constant != other.constant and computed.rank == 4 and scale.rank > 2
      and scale.shape[-3:] != [1, 1, 1] and scale.shape[-2:] == [1, 1]
      and any(user.op == 'aten.add' and any(t.constant and t.rank > 2 and
      (t.shape[-3] != scale.shape[-3] or computed.shape[1] != scale.shape[-3]) for t in user.inputs) for user in node.users)
    verdict: repair
    passes: {skip: [common::fuse_elementwise_to_batchnorm]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2020"}]
    examples:
      - {call: "aten.add(aten.mul(x, g), b)", x: "f32[1,1,4,4]", g: "const f32[1,5,1,1]", b: "const f32[1,5,1,1]"}
      - {call: "aten.add(aten.mul(x, g), b)", x: "f32[1,5,4,4]", g: "const f32[1,5,1,1]", b: "const f32[1,5,1,1]", fires: false}

  - id: requantized-reshape
    summary: a reshape between dequantize and quantize is done on the integers, even when the two scales differ
    ops: [aten.view, aten._unsafe_view]
    let:
      before: origin(self, ['aten.view', 'aten.clone', 'aten.alias']).producer
    when: >-
      before is not None and before.op == 'quantized_decomposed.dequantize_per_tensor'
      and any(user.op == 'quantized_decomposed.quantize_per_tensor' and user.args[1:6] != before.args[1:6]
      for user in node.users)
    verdict: repair
    passes: {skip: [common::int_op_canonicalization]}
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

# yaml-language-server: $schema=../../schema/rules.schema.json
# Masks of finite numbers that float16 would make infinite, which gives NaN for a fully masked row.
format: 3
groups:
  SATURATING: [aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.mul, aten.where.self,
    aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, aten.masked_fill, aten.full, aten.full_like,
    aten.new_full, aten.scaled_dot_product_attention]
  # These give the same for a huge operand as for an infinite one.
  FLAT_AT_INFINITY: [aten.sigmoid, aten.tanh, aten.exp]
let:
  meets_finite_mask: any(t.holds_finite_mask for t in tensors_used)
rules:
  - id: float32-extreme-constant
    summary: a constant near float32's limit becomes infinite in float16
    why: >-
      Masks are often filled with torch.finfo(torch.float32).min. Once that value becomes infinite, it gives NaN for a
      fully masked row and for 0 times the mask. coremltools keeps an op in float32 only for constants below 1e38.
    ops: [SATURATING, aten.maximum, CLAMPS, COMPARISONS]
    applies: {precision: fp16}
    cases:
      filled:
        ops: [SATURATING]
        let:
          has_extreme_operand: any(is_extreme(a) for a in [self, other, value, fill_value, attn_mask])
        when: result.dtype != 'float16' and has_extreme_operand and not meets_finite_mask
        reason: a constant near float32's limit is clamped to float16's limit, so that it stays finite
        # Each op has only some of these arguments, and `stock` ignores the others.
        convert: >-
          stock(self=saturate(self), other=saturate(other), value=saturate(value), fill_value=saturate(fill_value),
          attn_mask=saturate_masked_rows(attn_mask))
      floor:
        ops: [aten.maximum, CLAMPS]
        let:
          has_extreme_floor: any(is_extreme(t) and t.low <= -1e38 for t in args[:2])
        when: result.dtype == 'float32' and has_extreme_floor and not meets_finite_mask
        reason: a lower bound near float32's limit is raised to float16's limit, so that the result stays finite
        convert: stock(saturate(self), saturate(args[1]))
      compared:
        ops: [COMPARISONS]
        let:
          reads_clamped: any(not t.constant and holds_beyond(t, 1e38, MASK_CARRIERS) for t in inputs)
          with_large_constant: any(t.constant and static(t.peak) and t.peak > 65504 for t in [self, other])
        when: reads_clamped and with_large_constant and not meets_finite_mask
        reason: its operand may hold a constant that was clamped to float16's limit, which is compared as it was before
        convert: stock(unsaturate(self), unsaturate(other))
    verdict: repair
    assumes: {clamps_from: 65504, largest_float: 30000, finite: [query, key, value]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/35605d4f3695cb639dbc49785b83c5f9f4ddfe24"}]
    examples:
      - {call: "aten.softmax(aten.add(x, m), -1)", x: "f32[2,4]", m: "const f32[2,1] = [0.0, -3.4e38]", fires: filled}
      - call: >-
          [aten.softmax(y, -1) for y in [aten.where(aten.gt(x, 0), x, m), aten.where(aten.gt(x, 0), -3.4e38, x),
          aten.where(aten.gt(x, 0), x, -3.4e38), aten.maximum(x, m), aten.scaled_dot_product_attention(x, x, x, m)]]
        x: f32[1,2,2]
        m: const f32[2,2] = [0.0, -3.4e38, 0.0, 0.0]
        fires: [filled, floor]
      - call: aten.scaled_dot_product_attention(q, k, k, m)
        q: [[200.0]]
        k: [[-200.0], [200.0]]
        m: const f32[1,2] = [0.0, -3.4e38]
        fires: filled
      - call: >-
          [[aten.eq(y, -3.4028234e38), aten.gt(y, -1e9), aten.softmax(aten.clamp(aten.add(y, y), -3.4028234e38), -1)]
          for y in [aten.masked_fill(x, m, -3.4028234e38)]]
        x: f32[2,2]
        m: [[true, true], [false, true]]
        fires: [filled, floor, compared]
      - call: "[aten.gt(aten.clamp(aten.add(x, m), -1000.0), -1e9)]"
        x: f32[2,4]
        m: const f32[2,1] = [0.0, -100.0]
        fires: false
        near: [filled, floor, compared]

  - id: finite-mask
    summary: a mask such as -1e9 becomes infinite in float16, so the softmax of a fully masked row is NaN
    why: >-
      A softmax depends only on the differences within a row. So the masks are summed apart from the scores, in float32,
      and each row's largest entry is subtracted. A clamp would lose the order of two masks, and overflow in their sum.
      Without this rule, finite-mask-in-float32 would take each softmax off the Neural Engine.
    ops: [SOFTMAXES]
    applies: {precision: fp16}
    let:
      masked: origin(self, MASK_SCALINGS + MASK_RESHAPES)
    when: >-
      self.holds_finite_mask and self.dtype == 'float32' and self.rank > 0
      and masked.is_computed and masked.producer.op in MASK_SUMS + MASK_FILLS
    reason: each row's largest mask is subtracted from its masks, so that a fully masked row stays finite
    replace: stock(mask_normalized(self, dim))
    # A score at float16's limit would tie with a mask that is clamped to that limit.
    # Two masks that are both more than 65,504 below the row's largest become equal. That shows only if -inf in the
    # scores hides all the rest.
    assumes: {largest_float: 30000, finite: [self]}
    verdict: repair
    examples:
      - {call: "aten.softmax(aten.masked_fill(x, m, -1e9), -1)", x: "f32[2,2]", m: &hidden [[true, true], [false, true]]}
      - call: aten._softmax(aten.add(aten.add(x, causal), aten.mul(aten.sub(keep, 1.0), 1e9)), -1, False)
        x: f32[2,2]
        causal: const f32[2,2] = [0.0, -1.0e+9, 0.0, 0.0]
        keep: [0.0, 0.0]
      - {call: "aten.softmax(aten.masked_fill(x, m, -1e4), -1)", x: "f32[2,2]", m: *hidden, fires: false}

  - id: finite-mask-of-attention
    summary: attention's mask of a number such as -1e9 becomes infinite in float16, so a fully masked row is NaN
    ops: [aten.scaled_dot_product_attention]
    applies: {precision: fp16}
    when: attn_mask is not None and attn_mask.holds_finite_mask and result.dtype == 'float32' and dropout_p == 0
    verdict: repair
    reason: it is written out, so that finite-mask can fit the mask of its softmax to float16
    replace: attention_written_out(query, key, value, attn_mask, scale)
    assumes: {finite: [query, key, value], steps_fit: true}
    examples:
      - {call: "aten.scaled_dot_product_attention(q, q, q, aten.where(m, -1e9, 0.0))", q: "f32[1,2,2,4]", m: *hidden}
      - {call: "aten.scaled_dot_product_attention(q, q, q, aten.where(m, -1e4, 0.0))", q: "f32[1,2,2,4]", m: *hidden, fires: false}

  - id: finite-mask-in-float32
    summary: an op on a mask such as -1e9 needs float32, since float16 would make the mask infinite
    why: >-
      coremltools keeps only the op that reads the constant in float32. After it, 0 times the mask is NaN, and the
      maximum of a masked row is -inf.
    ops: [MASK_CARRIERS, MASK_USERS, COMPARISONS, LOGARITHMS]
    applies: {precision: fp16}
    let:
      infinity_would_do: >-
        all(n.op in FLAT_AT_INFINITY or n.op in MOVES + MASK_FILLS + ['aten.add'] and not n.result.is_output
        for n in downstream(node, MASK_CARRIERS))
    when: meets_finite_mask and not result.constant and not infinity_would_do
    verdict: float32
    reason: it computes with a mask that float16 would make infinite
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mul(aten.amax(aten.masked_fill(x, m, -1e9), [1]), k)", x: "f32[2,2]", m: *hidden, k: [0.0, 1.0]}
      - {call: "aten.sigmoid(aten.add(aten.masked_fill(x, m, -1e9), x))", x: "f32[2,2]", m: *hidden, fires: false}
      - {call: "aten.add(aten.mul(x, 1e5), x)", x: [0.001, -0.002], fires: false}

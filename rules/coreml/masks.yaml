# yaml-language-server: $schema=../../schema/rules.schema.json
# Masks of finite numbers, such as -1e9, that float16 would make infinite. That gives NaN for a fully masked row.
format: 3
groups:
  # These give the same for a huge operand as for an infinite one.
  FLAT_AT_INFINITY: [aten.sigmoid, aten.tanh, aten.exp]
rules:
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
      # Integer scores may be as large as the mask.
      has_float_scores: all(t.dtype not in INTS for t in masked.producer.inputs)
    when: >-
      self.holds_finite_mask and self.dtype == 'float32' and self.rank > 0
      and masked.is_computed and masked.producer.op in MASK_SUMS + MASK_FILLS and has_float_scores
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
      - {call: "aten.softmax(aten.add(x, c), -1)", x: [false, true, true], c: "const f32[3] = [0.0, -1.0e+9, 0.0]"}
      - {call: "aten.softmax(aten.add(i, c), -1)", i: [5, 1000000000], c: "const f32[2] = [0.0, -1.0e+9]", fires: false}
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
      meets_finite_mask: any(t.holds_finite_mask for t in tensors_used)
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

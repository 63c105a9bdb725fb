# yaml-language-server: $schema=../../schema/rules.schema.json
# Attention rewrites that others have measured to be faster on a Neural Engine.
format: 3
groups:
  VIEWS: [aten.view.default, aten._unsafe_view]
patterns:
  # Each head repeated in place, as transformers' repeat_kv and repeat_interleave do it.
  REPEATED_KEYS: VIEWS((key_copies := expand(unsqueeze(keys, 2 | -3), ...)), _) | repeat_interleave(keys, _, 1 | -3)
  REPEATED_VALUES: >-
    VIEWS((value_copies := expand(unsqueeze(values, 2 | -3), ...)), _) | repeat_interleave(values, _, 1 | -3)
  MIL_SCORES: >-
    mil.matmul(x=queries, y=keys, transpose_x=False, transpose_y=turned)
    | mil.matmul(x=queries, y=keys, transpose_x=False, transpose_y=turned) * factor
    | mil.matmul(x=queries, y=keys, transpose_x=False, transpose_y=turned) / divisor
rules:
  - id: attention-sliced-queries
    summary: >-
      attention over 1,280 or more queries is faster and needs less memory when the queries are processed in slices
    why: >-
      coremltools has a pass for this, but it is off by default and handles only the fused op with a mask of rank 2. Its
      author timed a model on a Neural Engine at 87 ms instead of 132 ms, with 45% less memory.
    scope: mil
    # This pass runs only once, after the rule fused-attention has decomposed the fused op.
    before: common::update_output_dtypes
    applies: {precision: fp16}
    needs_fix: true
    match: >-
      mil.matmul(x=(weights := mil.softmax(x=MIL_SCORES | MIL_SCORES + mask, axis=along)), y=values, transpose_x=False)
    through: [mil.identity, mil.cast]
    let:
      count: queries.shape[-2]
      is_over_keys: along.value in [-1, weights.rank - 1]
      is_scaled_by_number: all(t is None or t.numel == 1 for t in [factor, divisor])
    when: >-
      queries.rank > 1 and values.rank > 1 and static(count) and count >= 1280 and is_over_keys
      and all(t.dtype == 'float32' for t in [queries, keys, values])
      and is_scaled_by_number and len(weights.users) == 1 and not weights.is_output
    verdict: repair
    reason: its {count} queries are processed in 16 slices
    help: The timing is from coremltools' pull request 2418. No device has run this model with the rewrite.
    replace: attention_in_slices(queries, keys, turned, factor, divisor, mask, slices=16)
    evidence: [{grade: measured, source: "https://github.com/apple/coremltools/pull/2418"}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, k, k, m)", q: "f32[1,2,1283,4]", k: "f32[1,2,3,4]", m: "f32[1,1,1283,3]"}
      - call: >-
          [mil.matmul(x=mil.softmax(x=scores), y=k)
          for scores in [mil.matmul(x=q, y=k) * 0.5 + m, mil.real_div(x=mil.matmul(x=q, y=k, transpose_y=True), y=2.0)]]
        q: f32[1280,2]
        k: f32[2,2]
        m: f32[1280,2]
      - {call: "mil.matmul(x=mil.softmax(x=mil.matmul(x=q, y=k)), y=k)", q: "f32[1279,4]", k: "f32[4,4]", fires: false}

  - id: attention-shared-keys
    summary: grouped-query attention is faster if the queries of a group are stacked, and the keys are not repeated
    why: ExecuTorch's static Llama does this for iOS 26, and its author timed it 10 to 15% faster.
    applies: {ios: ">=26", precision: fp16}
    needs_fix: true
    match:
      - scaled_dot_product_attention(_, REPEATED_KEYS, REPEATED_VALUES, ...)
      - scaled_dot_product_attention(_, keys, values, ...)
    let:
      heads: keys.shape[1]
      group: query.shape[1] // heads
      has_heads: query.rank == keys.rank == values.rank == 4 and static([query.shape[1], heads]) and values.shape[1] == heads
      # Attention reads the keys and values with more heads, and otherwise as they are.
      only_heads_grow: >-
        all(t.shape[:1] + t.shape[2:] == read.shape[:1] + read.shape[2:] for t, read in [[keys, key], [values, value]])
      only_copies_are_expanded: >-
        all(copies is None or copies.shape[:2] + copies.shape[3:] == t.shape
        for copies, t in [[key_copies, keys], [value_copies, values]])
      heads_share_mask: attn_mask is None or attn_mask.rank < 3 or attn_mask.shape[-3] == 1
    when: >-
      has_heads and keys.shape[0] == query.shape[0] and only_heads_grow and only_copies_are_expanded and group > 1
      and heads_share_mask
    verdict: repair
    reason: the {group} query heads of each key head are stacked, so that no key or value is repeated
    help: The timing is from ExecuTorch's pull request 16144. No device has run this model with the rewrite.
    replace: attention_on_shared_keys(query, keys, values, attn_mask, is_causal)
    assumes: {finite: [query, key, value]}
    evidence: [{grade: measured, source: "https://github.com/pytorch/executorch/pull/16144"}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, k, k, None, 0.0, True, enable_gqa=True)", q: "f32[1,4,3,8]", k: "f32[1,2,3,8]"}
      - call: >-
          [aten.scaled_dot_product_attention(q, r, r, m) for r in [aten.repeat_interleave(k, 2, 1),
          aten.reshape(aten.expand(aten.unsqueeze(k, 2), [1, 2, 2, 3, 2]), [1, 4, 3, 2])]]
        q: f32[1,4,2,2]
        k: f32[1,2,3,2]
        m: f32[2,3]
      - call: >-
          [aten.scaled_dot_product_attention(q, r, r)
          for r in [aten.reshape(aten.expand(aten.unsqueeze(k, 2), [2, 2, 1, 3, 2]), [1, 4, 3, 2])]]
        q: f32[1,4,2,2]
        k: f32[1,2,3,2]
        fires: false
      - call: >-
          [aten.scaled_dot_product_attention(q, r, r)
          for r in [aten.reshape(aten.expand(aten.unsqueeze(k, 2), [2, 2, 1, 3, 2]), [1, 4, 3, 2])]]
        q: f32[2,4,2,2]
        k: f32[2,2,3,2]
        fires: false

# yaml-language-server: $schema=../../schema/rules.schema.json
# Attention whose scores are too large for float16 to tell apart.
format: 3
patterns:
  KEY_ROWS: (rows := view((projected := linear(hidden, key_weight, key_bias)), _))
  KEY_HEADS: transpose(KEY_ROWS, 1, 2) | permute(KEY_ROWS, [0, 2, 1, 3])
  KEY_PRODUCT: (product := matmul(query, (columns := transpose(KEY_HEADS, first, second))))
  KEY_SCORES: KEY_PRODUCT * factor | KEY_PRODUCT / divisor | KEY_PRODUCT
rules:
  - id: key-bias
    summary: a large bias of the keys makes attention's scores too large for float16 to tell apart
    why: >-
      The bias adds the same amount to every score of a query, and the softmax cancels that, so training leaves it free to
      grow. In wav2vec2 it lifts the scores to 18,000, where float16 has steps of 16. Without it they stay below 500.
    applies: {precision: fp16}
    let:
      has_large_bias: >-
        key_bias is not None and key_bias.constant and static(key_bias.peak) and key_bias.peak >= 4 and key_bias.rank == 1
      is_split_into_heads: projected.rank == 3 and rows.rank == 4 and rows.shape[:2] == projected.shape[:2]
      # Keys that something else reads, such as a cache, would have to be computed twice.
      keys_have_one_reader: >-
        all(t.dtype == result.dtype and len(t.users) == 1 and not t.is_output for t in [projected, rows, rows.users[0].result])
      unbiased_keys: aten.transpose(aten.view(aten.linear(hidden, key_weight), rows.shape), 1, 2)
    when: has_large_bias and is_split_into_heads and keys_have_one_reader
    cases:
      fused:
        match: scaled_dot_product_attention(query, KEY_HEADS, ...)
        replace: stock(key=unbiased_keys)
      written-out:
        match: ["softmax(KEY_SCORES + mask, dim, ...)", "softmax(KEY_SCORES, dim, ...)"]
        let:
          is_over_keys: dim in [-1, 3] and sorted([first % 4, second % 4]) == [2, 3] and self.shape == product.shape and product.rank == 4
          is_scaled_by_number: all(t is None or not is_tensor(t) or t.rank == 0 for t in [factor, divisor])
          scores_have_one_reader: all(t.dtype == result.dtype and len(t.users) == 1 and not t.is_output for t in [columns, product, self])
        when: is_over_keys and is_scaled_by_number and scores_have_one_reader
        replace: stock(attention_scores(query, unbiased_keys, factor, divisor, mask))
    verdict: repair
    reason: its keys' bias of up to {key_bias.peak} is left out, since it only makes the scores large
    assumes: {finite: [query, input], steps_fit: true}
    evidence: [{grade: reproduced}]
    examples:
      - call: >-
          [aten.scaled_dot_product_attention(q, k, q, is_causal=True)
          for k in [aten.transpose(aten.view(aten.linear(x, w, b), [1, 3, 2, 2]), 1, 2)]]
        q: f32[1,2,3,2]
        x: f32[1,3,4]
        w: const f32[4,4]
        b: const f32[4] = [900.0, -800.0, 700.0, 1000.0]
        fires: fused
      - call: >-
          [aten.softmax(aten.add(aten.mul(aten.matmul(q, aten.transpose(k, -1, -2)), 0.7), m), -1)
          for k in [aten.permute(aten.view(aten.linear(x, w, b), [1, 3, 2, 2]), [0, 2, 1, 3])]]
        q: f32[1,2,3,2]
        x: f32[1,3,4]
        m: f32[3,3]
        w: const f32[4,4]
        b: const f32[4] = [900.0, -800.0, 700.0, 1000.0]
        fires: written-out
      - call: >-
          [aten.softmax(aten.div(aten.matmul(q, aten.transpose(k, 2, 3)), 1.4), 3)
          for k in [aten.transpose(aten.view(aten.linear(x, w, b), [1, 3, 2, 2]), 1, 2)]]
        q: f32[1,2,3,2]
        x: f32[1,3,4]
        w: const f32[4,4]
        b: const f32[4] = [900.0, -800.0, 700.0, 1000.0]
        fires: written-out
      - call: >-
          [aten.scaled_dot_product_attention(q, k, q) for k in [aten.transpose(aten.view(aten.linear(x, w, b), [1, 3, 2, 2]), 1, 2)]]
        q: f32[1,2,3,2]
        x: f32[1,3,4]
        w: const f32[4,4]
        b: const f32[4] = [0.5, -0.5, 1.0, 2.0]
        fires: false
        near: fused
      - call: >-
          [aten.softmax(aten.matmul(q, aten.transpose(k, 2, 3)), 2)
          for k in [aten.transpose(aten.view(aten.linear(x, w, b), [1, 3, 2, 2]), 1, 2)]]
        q: f32[1,2,3,2]
        x: f32[1,3,4]
        w: const f32[4,4]
        b: const f32[4] = [5.0, -5.0, 1.0, 2.0]
        fires: false
        near: written-out

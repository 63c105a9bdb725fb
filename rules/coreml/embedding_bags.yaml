# yaml-language-server: $schema=../../schema/rules.schema.json
# Embeddings that are pooled in bags.
format: 3
rules:
  - id: embedding-bag
    summary: embedding_bag has no converter and no portable kernel, so it becomes a lookup and a mask for each bag
    ops: [aten.embedding_bag]
    let:
      rows: aten.embedding(weight, indices)
      members: bag_members(weight, indices, offsets, include_last_offset, padding_idx)
      # The mask grows with the product of the bags and the entries, and a maximum copies the rows for each bag.
      mask_elements: largest(offsets.numel) * largest(indices.numel) * (largest(weight.shape[-1]) if mode == 2 else 1)
      # The mask's zeros would turn an infinite weight into NaN.
      has_finite_weight: not weight.constant or max(-weight.low, weight.high) < (65504 if precision == 'fp16' else inf)
    when: >-
      indices.rank == 1 and (not static(indices.numel) or indices.numel > 0) and not any(used(i) for i in [1, 2, 3])
      and (mask_elements <= 2 ** 24 or mask_elements == inf) and has_finite_weight
    cases:
      sum:
        when: mode == 0
        replace: "[bag_sums(rows, members, per_sample_weights)]"
      mean:
        # Float16 must hold a bag's count.
        when: mode == 1 and not 2 ** 15 < largest(indices.numel) < inf
        replace: "[bag_means(rows, members)]"
      max:
        when: mode == 2
        replace: "[bag_maxima(rows, members)]"
    verdict: repair
    reason: replaced with a lookup and a mask for each bag, since it has no converter and no portable kernel
    assumes: {finite: [weight]}
    examples:
      - call: "[aten.embedding_bag.padding_idx(w, i, o, False, mode, False, None, False, 1)[0] for mode in range(3)]"
        w: const f32[4,3]
        i: [0, 2, 1, 3, 3]
        o: [0, 3, 3]
        fires: [sum, mean, max]
      - {call: "[aten.embedding_bag(w, i, o, False, mode)[2] for mode in range(3)]", w: "const f32[4,3]", i: [0, 2], o: [0], fires: false, near: [sum, mean, max]}

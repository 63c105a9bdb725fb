# yaml-language-server: $schema=../../schema/rules.schema.json
# Tensors without elements.
format: 3
groups:
  # These ops only forward the empty constant that a cache is initialized with.
  FORWARDING: [aten.lift_fresh_copy, aten.clone, aten.alias, aten.detach, aten._to_copy]
rules:
  - id: empty-tensor
    summary: MIL ops cannot read or produce tensors without elements
    ops: ["*"]
    except_ops: [FORWARDING, aten._native_batch_norm_legit_no_training]
    when: >-
      any(static(n) and n == 0 for t in (results if node.op in ['aten.cat', 'aten.concat'] else tensors_used)
      for n in t.shape)
    verdict: cpu
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/1040"}]
    examples:
      - {call: "aten.sum(aten.repeat(x, [0, 2]))", x: "f32[2,3]"}
      - {call: "aten.cat([c, x], 1)", c: "const f32[2,0]", x: "f32[2,3]", fires: false}

  - id: empty-write
    summary: a write to an empty slice changes nothing, and would split the delegate
    ops: [aten.slice_scatter]
    when: any(static(n) and n == 0 for n in src.shape) and all(not static(n) or n > 0 for n in self.shape)
    verdict: repair
    reason: it writes no element, so it is removed
    replace: self
    examples:
      - {call: "aten.slice_scatter(x, aten.cos(aten.slice(x, 0, 2, 2)), 0, 2, 2)", x: "f32[4,3]"}
      - {call: "aten.slice_scatter(x, aten.cos(aten.slice(x, 0, 2, 3)), 0, 2, 3)", x: "f32[4,3]", fires: false}

  - id: empty-part
    summary: an empty part of a split or a join would run outside Core ML, and split the delegate
    ops: [aten.split_with_sizes, aten.cat, aten.concat, aten.concatenate, aten.hstack, aten.vstack]
    when: any(all(not static(n) or n > 0 for n in r.shape) for r in results)
    cases:
      split:
        ops: [aten.split_with_sizes]
        when: static(split_sizes) and 0 in split_sizes
        reason: it is split without its empty parts
        replace: split_around_empty_parts(self, split_sizes, dim)
      join:
        ops: [aten.cat, aten.concat, aten.concatenate, aten.hstack, aten.vstack]
        let:
          is_empty: "[any(static(n) and n == 0 for n in t.shape) for t in tensors]"
        # The converter itself drops a stored empty tensor, such as a cache starts with.
        when: >-
          any(empty and (not t.constant or len(upstream(t, FORWARDING)) > 0) for t, empty in zip(tensors, is_empty))
        reason: its empty operands are left out
        replace: stock(tensors=[t for t, empty in zip(tensors, is_empty) if not empty])
    verdict: repair
    examples:
      - {call: "aten.cat([aten.cos(t) for t in aten.split_with_sizes(x, [2, 0, 1], 1)], 1)", x: "f32[2,3]", fires: [split, join]}
      - {call: "aten.vstack([aten.slice(x, 0, 2), x])", x: "f32[2,3]", fires: join}
      - {call: "aten.cat([c] + aten.split_with_sizes(x, [2, 1], 1), 1)", c: "const f32[2,0]", x: "f32[2,3]", fires: false, near: [split, join]}

  - id: empty-tensor-edge
    summary: passing an empty tensor to a Core ML model is reported to crash
    scope: boundary
    when: any(static(n) and n == 0 for n in value.shape)
    verdict: cpu
    reason: "`{value.name}` has no elements and would cross the delegate boundary"
    evidence: [{grade: reported, source: "https://github.com/pytorch/torchchat/pull/742"}]
    examples:
      - {call: "aten.clone(past)", past: "f32[2,0]"}
      - {call: "aten.clone(past)", past: "f32[2,1]", fires: false}

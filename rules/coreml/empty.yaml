# yaml-language-server: $schema=../../schema/rules.schema.json
# Tensors without elements.
format: 2
rules:
  - id: empty-tensor
    summary: MIL ops cannot read or produce tensors without elements
    ops: ["*"]
    # These ops only forward or drop the empty constant that a cache is initialized with.
    except_ops: [aten.lift_fresh_copy, aten.clone, aten.alias, aten.detach, aten._to_copy,
                 aten._native_batch_norm_legit_no_training]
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

# yaml-language-server: $schema=../../schema/rules.schema.json
# Ranks, empty tensors and memory layouts.
format: 2
rules:
  - id: rank-above-5
    summary: Core ML's tensors have at most 5 dims
    why: coremltools does rewrite a static, unbranched chain of view, permute and clone into steps of lower rank.
    ops: ["*"]
    let:
      high: "[t for t in tensors_used if t.rank > 5]"
    when: >-
      len(high) > 0 and (node.op not in ['aten.view', 'aten._unsafe_view', 'aten.permute', 'aten.clone']
      or any(not static(t.shape) or len(t.users) != 1 or t.constant for t in high))
    verdict: cpu
    reason: it reads or makes a tensor of rank {max(t.rank for t in high)}, and Core ML's limit is 5
    help: Merge dims that the op treats alike.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.view(aten.cos(aten.view(x, [2, 1, 2, 1, 2, 2])), [16])", x: "f32[16]"}
      - {call: "aten.reshape(aten.permute(aten.view(x, [2, 3, 2, 2, 2, 2]), [0, 1, 3, 2, 4, 5]), [96])", x: "f32[96]", fires: false}

  - id: rank-above-5-edge
    summary: a Core ML model cannot take or return a tensor of more than 5 dims
    scope: boundary
    when: value.rank > 5
    verdict: cpu
    reason: "`{value.name}` has rank {value.rank} and would cross Core ML's edge"
    help: Merge dims that the model treats alike.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cos(aten.view(aten.cos(x), [2, 1, 2, 1, 2, 2]))", x: "f32[16]"}
      - {call: "aten.cos(aten.view(x, [16]))", x: "f32[2,1,2,2,2]", fires: false}

  - id: empty-tensor
    summary: MIL ops do not take or make tensors without elements
    ops: ["*"]
    # These pass on, or drop, the empty constant that a cache starts as.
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

  - id: empty-tensor-edge
    summary: passing an empty tensor to a Core ML model is reported to crash
    scope: boundary
    when: any(static(n) and n == 0 for n in value.shape)
    verdict: cpu
    reason: "`{value.name}` has no elements and would cross Core ML's edge"
    evidence: [{grade: reported, source: "https://github.com/pytorch/torchchat/pull/742"}]
    examples:
      - {call: "aten.clone(past)", past: "f32[2,0]"}
      - {call: "aten.clone(past)", past: "f32[2,1]", fires: false}

  - id: memory-format
    summary: coremltools knows only the default dim order
    ops: [aten.clone, aten._to_copy, aten.empty]
    when: >-
      memory_format in ['channels_last', 'channels_last_3d'] or dim_order is not None and dim_order != sorted(dim_order)
    verdict: cpu
    help: Export without channels_last. Core ML chooses its own layout.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.sum(aten.clone(x, memory_format='channels_last'), [1, 2])", x: "f32[1,3,2,2]"}
      - {call: "aten.cos(aten.clone(x, memory_format='contiguous_format'))", x: "f32[1,3,2,2]", fires: false}

  - id: strided-input
    summary: a Core ML model takes inputs only in the default dim order
    scope: boundary
    when: enters and value.rank > 1 and not value.contiguous
    verdict: cpu
    reason: it reads `{value.name}`, which is not in the default dim order
    help: Export with contiguous example inputs, and without channels_last.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.sum(x, [1, 2])", x: "channels_last f32[1,3,2,2]"}
      - {call: "aten.cos(x)", x: "f32[1,3,2,2]", fires: false}

  - id: strided-output
    summary: the runtime writes a delegate's outputs in the default dim order, whatever order is declared
    scope: boundary
    when: leaves and value.rank > 1 and not value.contiguous
    verdict: cpu
    reason: its result `{value.name}` is not in the default dim order, and would come out scrambled
    help: Call contiguous() on it.
    evidence:
      - grade: documented
        source: https://github.com/pytorch/executorch/tree/cff6f4dd/backends/apple/coreml/runtime/delegate
        note: ETCoreMLModelManager.mm resets an output's strides before it is copied.
    examples:
      - {call: "aten.nonzero(x)", x: [[1.0, 0.0, 2.0], [0.0, 3.0, 4.0]]}
      - {call: "aten.permute(aten.cos(x), [1, 0])", x: "f32[2,3]", fires: false}

  - id: strided-weight
    summary: a weight in another dim order hands that order on to results, which a delegate cannot return
    ops: ["*"]
    when: >-
      any(t.producer is None and t.constant and not t.contiguous for t in inputs if t.rank > 1)
      and len(results) == 1 and not result.contiguous
    verdict: repair
    reason: its result is put in the default dim order, which costs nothing in Core ML
    replace: aten.clone(stock(), memory_format='contiguous_format')
    examples:
      - {call: "aten.conv2d(x, w)", x: "f32[1,3,4,4]", w: "const channels_last f32[2,3,2,2]"}
      - {call: "aten.view(aten.permute(aten.conv2d(x, w), [0, 2, 3, 1]), [-1])", x: "f32[1,3,4,4]", w: "const channels_last f32[2,3,2,2]"}
      - {call: "aten.conv2d(x, w)", x: "f32[1,3,4,4]", w: "const f32[2,3,2,2]", fires: false}

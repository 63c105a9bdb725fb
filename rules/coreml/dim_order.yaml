# yaml-language-server: $schema=../../schema/rules.schema.json
# Memory layouts. Core ML chooses its own, so a model is kept in the default dim order.
format: 3
let:
  asks_other_order: >-
    memory_format in ['channels_last', 'channels_last_3d'] or dim_order is not None and dim_order != sorted(dim_order)
rules:
  - id: memory-format
    summary: coremltools supports only the default dim order
    why: >-
      This rule covers model outputs that ask for another dim order. The rule inner-memory-format covers all other
      tensors.
    ops: [aten.clone, aten._to_copy, aten.empty]
    when: asks_other_order
    verdict: cpu
    help: Export without channels_last. Core ML chooses its own layout.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.sum(aten.clone(x, memory_format='channels_last'), [1, 2])", x: "f32[1,3,2,2]", ignore: inner-memory-format}
      - {call: "aten.cos(aten.clone(x, memory_format='contiguous_format'))", x: "f32[1,3,2,2]", fires: false}

  - id: inner-memory-format
    summary: a change of dim order inside the model would only split the delegate
    ops: [aten.clone, aten._to_copy, aten.empty]
    when: asks_other_order and not result.is_output
    verdict: repair
    reason: its result stays in the default dim order, since Core ML chooses its own layout
    replace: stock(memory_format='contiguous_format')
    examples:
      - {call: "aten.view(aten.permute(aten.clone(x, memory_format='channels_last'), [0, 2, 3, 1]), [-1])", x: "f32[1,3,2,2]"}
      - {call: "aten.clone(x, memory_format='channels_last')", x: "f32[1,3,2,2]", fires: false}

  - id: strided-operand
    summary: an input in a non-default dim order propagates that order, which keeps every later op outside Core ML
    ops: ["*"]
    except_ops: [aten.as_strided]
    when: >-
      any(t.rank > 1 and not t.is_computed and not t.constant and not t.contiguous for t in inputs)
      and len(results) > 0 and not result.is_size and not (node.op == 'aten.clone' and result.contiguous)
    verdict: repair
    reason: its operand is copied to the default dim order first
    replace: stock_on([t if t.contiguous else aten.clone(t, memory_format='contiguous_format') for t in inputs])
    examples:
      - {call: "aten.relu(aten.conv2d(x, w))", x: "channels_last f32[1,3,4,4]", w: "const f32[2,3,2,2]"}
      - {call: "aten.relu(aten.conv2d(x, w))", x: "f32[1,3,4,4]", w: "const f32[2,3,2,2]", fires: false}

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
    summary: a weight in a non-default dim order propagates that order to results, which a delegate cannot return
    ops: ["*"]
    why: >-
      A 1x1 kernel may look contiguous and still propagate its dim order, so the condition tests the result and not the
      weight.
    when: len(results) == 1 and any(t.rank > 1 and not t.is_computed and t.constant for t in inputs) and not result.contiguous
    verdict: repair
    reason: its result is put in the default dim order, which costs nothing in Core ML
    replace: aten.clone(stock(), memory_format='contiguous_format')
    examples:
      - {call: "aten.conv2d(x, w)", x: "f32[1,3,4,4]", w: "const channels_last f32[2,3,2,2]"}
      - {call: "aten.view(aten.permute(aten.conv2d(x, w), [0, 2, 3, 1]), [-1])", x: "f32[1,3,4,4]", w: "const channels_last f32[2,3,2,2]"}
      - {call: "aten.conv2d(x, w)", x: "f32[1,3,4,4]", w: "const f32[2,3,2,2]", fires: false}

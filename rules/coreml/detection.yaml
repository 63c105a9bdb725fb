# yaml-language-server: $schema=../../schema/rules.schema.json
# Non-maximum suppression.
format: 3
let:
  most_boxes: 2 ** 20
groups:
  # batched_nms moves each class's boxes apart with these ops, to coordinates that float16 cannot hold.
  BOX_OFFSETS: [aten.add, aten.mul, aten.unsqueeze, aten.slice, aten._to_copy, aten.where.self, aten.clone, aten.alias]
rules:
  - id: nms-at-fixed-size
    summary: nms has no portable kernel, and a delegate cannot return its result, whose length depends on data
    ops: [torchvision.nms]
    let:
      slots: largest(node.args[0].shape[0])
    when: 0 < slots <= most_boxes and iou_threshold >= 0
    cases:
      all-boxes:
        when: not node.args[0].data_dependent
        reason: Core ML suppresses into {slots} slots, and the unused ones are trimmed outside
        replace: nms(dets, scores, iou_threshold, slots)
      filtered-boxes:
        when: node.args[0].data_dependent
        reason: its boxes are padded to {slots} for Core ML, and the unused slots are trimmed outside
        replace: nms_after_padding(dets, scores, iou_threshold, slots)
    verdict: repair
    examples:
      - call: torchvision.nms(b, s, 0.4)
        b: &boxes f32[4..9,4] = [0.0, 0.0, 9.0, 9.0, 1.0, 1.0, 10.0, 10.0, 20.0, 5.0, 30.0, 9.0, 4.0, 4.0, 13.0, 13.0]
        s: &scores f32[4..9] = [0.5, 0.75, -0.25, 0.125]
        fires: all-boxes
      - call: "[torchvision.nms(aten.index(b, [i]), aten.index(s, [i]), 0.4) for i in aten.where(aten.gt(s, 0))]"
        b: *boxes
        s: *scores
        fires: filtered-boxes
      - call: torchvision.nms(aten.index(b, [aten.where(aten.gt(s, 0))[0]]), aten.index(s, [aten.where(aten.ge(s, 0))[0]]), 0.4)
        b: *boxes
        s: *scores
        fires: filtered-boxes
      - call: "[torchvision.nms(b, s, 0.4)] + [torchvision.nms(aten.index(b, [i]), aten.index(s, [i]), 0.4) for i in aten.where(aten.gt(s, 0))]"
        b: f32[4..,4]
        s: f32[4..]
        fires: false
        near: [all-boxes, filtered-boxes]

  - id: nms-without-bound
    summary: nms runs in Core ML at a fixed size, so the number of boxes needs an upper bound of about a million at most
    ops: [torchvision.nms]
    when: largest(dets.shape[0]) > most_boxes
    verdict: cpu
    help: Give the dynamic size a maximum, or take the best boxes with topk first.
    examples:
      - {call: "torchvision.nms(b, s, 0.4)", b: "f32[4..,4]", s: "f32[4..]"}
      - {call: "torchvision.nms(b, s, 0.4)", b: "f32[4..9,4]", s: "f32[4..9]", fires: false}

  - id: surviving-boxes
    summary: suppression at a fixed size is MIL's non_maximum_suppression, which takes centers and extents
    ops: [coreml_rules.surviving_boxes]
    verdict: repair
    reason: it is converted as MIL's non_maximum_suppression
    convert: nms_in_slots(boxes, scores, iou_threshold, slots)
    examples:
      - {call: "coreml_rules.surviving_boxes(b, s, 0.4, 4)", b: *boxes, s: *scores, target: 16}
      - {call: "aten.topk(s, 2)", s: *scores, fires: false}

  - id: nms-in-float32
    summary: suppression, and the arithmetic that moves the boxes of each class apart, need float32
    ops: [coreml_rules.surviving_boxes, BOX_OFFSETS]
    applies: {precision: fp16}
    when: >-
      node.op == 'coreml_rules.surviving_boxes'
      or result.dtype in FLOATS and result.rank <= 2 and all(static(n) and n in [1, 4] for n in result.shape[1:])
      and any(n.op == 'coreml_rules.surviving_boxes' for n in downstream(node, BOX_OFFSETS))
    verdict: float32
    evidence:
      - grade: reported
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/coremltools/converters/mil/mil/ops/tests/iOS14/test_tensor_operation.py
        note: At float16 the op is an expected failure in a test, which may be stale.
    examples:
      - {call: "coreml_rules.surviving_boxes(aten.add(b, 60000.0), s, 0.4, 4)", b: *boxes, s: *scores}
      - {call: "aten.add(b, 6.0)", b: *boxes, fires: false}

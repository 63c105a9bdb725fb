# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that pick an element by its rank. Neither coremltools nor ExecuTorch can run them.
format: 3
rules:
  - id: ranked-element
    summary: this op has no converter and no portable kernel, so the element is read from a sorted copy
    ops: [aten.median, aten.kthvalue]
    let:
      axis: dim or 0
      rows: reshape(self, [-1]) if dim is None else self
      position: k - 1 if node.op == 'aten.kthvalue' else (rows.shape[axis] - 1) // 2
      picked: "[aten.index_select(t, axis, aten.full([1], position, dtype='int64')) for t in aten.sort(rows, axis)]"
    when: self.rank > 0 and all(not static(n) or n > 0 for n in self.shape)
    verdict: repair
    reason: it is read from a sorted copy, since the op has no converter and no portable kernel
    replace: reshape(picked[0], []) if dim is None else [t if keepdim else aten.squeeze(t, axis) for t in picked]
    examples:
      - {call: "[aten.median(x), aten.median(x, 1), aten.kthvalue(x, 2, 0, True)]", x: "f32[3,4..9]"}
      - {call: "aten.topk(x, 2)", x: "f32[3,4]", fires: false}

  - id: running-maximum
    summary: cummax has no converter and no portable kernel, so it becomes a few maxima with shifted copies
    ops: [aten.cummax]
    let:
      longest: min(largest(node.args[0].shape[dim]), 2 ** 24)
      peaks: running_maximum(self, dim, longest)
      positions: reshape(aten.arange(self.shape[dim]), [-1] + [1] * (self.rank - 1 - dim % self.rank))
    when: self.rank > 0 and self.dtype != 'bool' and all(not static(n) or n > 0 for n in self.shape)
    verdict: repair
    reason: replaced with a few maxima of shifted copies, since it has no converter and no portable kernel
    # The index is that of the latest element which equals the maximum.
    replace: "[peaks, running_maximum(positions * (self == peaks), dim, longest)]"
    examples:
      - {call: "aten.cummax(x, 1)", x: "f32[2,5..8]"}
      - {call: "aten.cummin(x, 1)", x: "f32[2,5]", fires: false}

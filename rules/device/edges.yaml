# yaml-language-server: $schema=../../schema/rules.schema.json
# Delegate inputs and outputs that crash on a device.
format: 3
groups:
  MASK_SHAPERS: [aten.unsqueeze, aten.view, aten.expand, aten._to_copy, aten.slice, aten.clone, aten.alias]
patterns:
  MASK_COUNT: (count := sum(counted, ...))
rules:
  - id: data-dependent-output
    summary: a delegate that returns a tensor whose shape depends on data crashes on a device
    why: Such a shape may be used inside a delegate, as in x[mask].sum().
    scope: boundary
    when: leaves and not static(value.shape) and value.data_dependent
    verdict: cpu
    reason: the shape of its result `{value.name}` depends on data, which is reported to crash on a device
    help: Keep the shape static, with torch.where in place of a mask, or with topk.
    evidence:
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/17537"}
      - grade: documented
        source: https://github.com/pytorch/executorch/tree/cff6f4dd/backends/apple/coreml/runtime/delegate
        note: multiarray.mm asserts that each size of an output is at least 1.
    examples:
      - {call: "aten.index(aten.cos(x), [m])", x: "f32[4]", m: [true, false, true, true]}
      - {call: "aten.sum(aten.index(aten.cos(x), [m]))", x: "f32[4]", m: [true, false, true, true], fires: false}

  - id: empty-default-shape
    summary: the runtime warms a model up at its smallest shape, which is empty if a dynamic size starts at 0
    why: Dim("n", max=100) starts at 0. No delegate can be given an empty tensor, so nothing is lost by starting at 1.
    scope: mil
    before: saving
    when: len(may_be_empty) > 0
    verdict: repair
    reason: a size of `{may_be_empty[0].name}` is declared from 1 and not from 0, as the runtime warms up at that shape
    passes: {add: [coreml_rules::sizes_from_one]}
    evidence:
      - grade: documented
        source: https://github.com/pytorch/executorch/tree/cff6f4dd/backends/apple/coreml/runtime/delegate
        note: MLModel_Prewarm.mm runs the model at its default shape.
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2516", note: Slicing fails with that bound.}
    examples:
      - {call: "aten.cos(x)", x: "f32[0..9,3]"}
      - {call: "aten.cos(x)", x: "f32[2..9,3]", fires: false}

  - id: masked-mean-dynamic
    summary: a masked mean over a dynamic length is reported to crash on the GPU and the Neural Engine
    why: >-
      The report's error names a pooled result whose shape depends on data, as that of a mask expanded to a run-time
      shape does. The same report finds that an encoder runs, whose attention has matrix products over that length. So
      the repair uses such a product and expands nothing. No device has confirmed it.
    match: >-
      (total := sum((product := x * mask), dims, keepdim=keeps))
      / (MASK_COUNT | MASK_COUNT + _ | CLAMPS(MASK_COUNT, ...) | maximum(MASK_COUNT, _))
    through: [aten.unsqueeze, aten.view, aten.expand, aten._to_copy]
    let:
      operands: product.producer.args
      # Nothing is pooled along an axis that one of the operands lacks.
      shapes: "[[1] * (product.rank - t.rank) + t.shape for t in operands]"
      dynamic: "[d for d in dims if not any(static(shape[d]) for shape in shapes)]"
      counts_its_mask: origin(mask, MASK_SHAPERS).expression == origin(counted, MASK_SHAPERS).expression
      has_product_shape: total.producer.args[0].shape == product.shape
      new_total: aten._to_copy(sum_as_product(operands, dims, keeps, dynamic[0]), dtype=total.dtype)
      new_count: sum_before_expand(count, count.producer.args[0], argument(count.producer, 'dim'))
    when: >-
      is_tensor(x) and is_tensor(mask) and x.rank >= mask.rank and is_list(dims) and product.dtype in FLOATS
      and counts_its_mask and static(has_product_shape) and has_product_shape and len(dynamic) > 0
    verdict: repair
    reason: it pools with a matrix product, since a masked mean over a dynamic length is reported to crash
    replace: stock(recomputed(self, total, new_total), recomputed(other, count, new_count))
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/issues/2825"}]
    examples:
      - call: &pooled aten.div(aten.sum(aten.mul(x, m), [1]), aten.clamp(aten.sum(m, [1]), 1e-9))
        x: f32[1,2..9,4]
        m: f32[1,2..9,1]
      - call: >-
          [aten.div(aten.sum(aten.mul(x, w), [1]), aten.maximum(aten.sum(w, [1]), aten.full([1], 1e-6)))
          for w in [aten._to_copy(aten.expand(aten.unsqueeze(m, -1), x.shape), dtype='float32')]]
        x: f32[2,3..9,4]
        m: i64[2,3..9]
      - {call: "aten.div(aten.sum(aten.mul(m, x), [-1]), aten.add(aten.sum(m, [-1]), 1e-6))", x: "f32[2,3,4..9]", m: "f32[2,1,4..9]"}
      - {call: *pooled, x: "f32[2..9,3,4]", m: "f32[2..9,3,1]", fires: false}

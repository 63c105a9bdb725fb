# yaml-language-server: $schema=../../schema/rules.schema.json
# Delegate inputs and outputs that crash on a device.
format: 2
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
    match: sum(x * mask, dims, ...) / (sum(mask, ...) | sum(mask, ...) + _)
    through: [aten.unsqueeze, aten.view, aten.expand, aten._to_copy, aten.clamp, aten.clamp_min]
    when: x.rank >= mask.rank and is_list(dims) and any(not static(x.shape[d]) for d in dims)
    verdict: warn
    help: Pad to a static length, pool in the app, or use the compute units cpu_only.
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/issues/2825"}]
    examples:
      - call: &pooled aten.div(aten.sum(aten.mul(x, m), [1]), aten.clamp(aten.sum(m, [1]), 1e-9))
        x: f32[1,2..9,4]
        m: f32[1,2..9,1]
      - {call: *pooled, x: "f32[2..9,3,4]", m: "f32[2..9,3,1]", fires: false}

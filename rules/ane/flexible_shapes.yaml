# yaml-language-server: $schema=../../schema/rules.schema.json
# Inputs with dynamic sizes.
format: 3
rules:
  - id: ane-flexible-shapes
    summary: a model whose inputs have size ranges is kept off the Neural Engine by default
    why: >-
      From iOS 17.4, Apple allows it when the model is loaded with the hint that reshapes are infrequent. ExecuTorch's
      runtime never sets that hint, so a .pte cannot benefit from it. In one report, a model with a range of 1 to 4 ran
      on the Neural Engine of an M4 Max.
    scope: mil
    ops: ["*"]
    when: node.flexibility == 'range' and any(not static(t.shape) for t in inputs + results)
    verdict: not_ane
    reason: its shape depends on a size range, which Apple says is kept off the Neural Engine
    help: List the sizes with --shapes (enumerated shapes), or export a method for each size.
    evidence:
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/docs-guides/source/flexible-inputs.md
      - grade: documented
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/docs-guides/source/faqs.md
      - grade: documented
        source: https://github.com/pytorch/executorch/blob/cff6f4dd32e630945b7188512c1f2b4f102b05ad/docs/source/backends/coreml/coreml-partitioner.md
    examples:
      - {call: "aten.relu(x)", x: "f32[2..9,4]"}
      - {call: "aten.relu(x)", x: "f32[2,4]", fires: false}

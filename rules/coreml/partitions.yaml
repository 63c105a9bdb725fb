# yaml-language-server: $schema=../../schema/rules.schema.json
# What a partition must have, and what it may hand back.
format: 1
rules:
  - id: partition-without-inputs
    summary: before iOS 18 a Core ML model needs an input
    scope: partition
    applies: {ios: "<18"}
    when: len(inputs) == 0
    verdict: cpu
    reason: its delegate would have no inputs, which Core ML accepts only from iOS 18
    help: Use the ios18 pack, or compute the value once and store it as a buffer.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11719"}]
    examples:
      - {call: "aten.cos(aten.arange(6.0))"}
      - {call: "aten.cos(aten.arange(6.0))", target: 18, fires: false}

  - id: partition-without-outputs
    summary: a Core ML model needs an output
    scope: partition
    when: len(outputs) == 0
    verdict: cpu
    reason: its delegate would hold only checks, and return nothing
    evidence: [{grade: reproduced}]
    examples:
      - {call: "[aten._assert_scalar(aten._local_scalar_dense(i) >= 0, 'negative'), aten.asinh(x)][1]", i: 3, x: "f32[2]"}
      - {call: "[aten._assert_scalar(aten._local_scalar_dense(i) >= 0, 'negative'), aten.sinh(x)][1]", i: 3, x: "f32[2]", fires: false}

  - id: constant-for-cpu-op
    summary: what is computed from weights alone stays with the op that uses it
    why: A delegate that only returns a weight costs a call, and hides the weight from the next partitioner.
    scope: boundary
    when: read_on_cpu and value.constant and node.has_kernel
    verdict: cpu
    reason: it only prepares the constant `{value.name}` for an op outside Core ML
    examples:
      - {call: "aten.fmod(x, aten.exp(c))", x: "f32[4]", c: "const f32[4]"}
      - {call: "aten.fmod(x, aten.exp(y))", x: "f32[4]", y: "f32[4]", fires: false}

  - id: repeated-output
    summary: an output that is an input or another output under a second name fails at run time
    why: >-
      Copies convert to nothing, and MIL's passes drop ops that change nothing and merge equal ones. Two of the
      delegate's values would then share one name.
    scope: partition
    let:
      harmless: >-
        ['aten.clone', 'aten.alias', 'aten.detach', 'aten._to_copy', 'aten.copy', 'aten.view', 'aten._unsafe_view',
        'aten.permute', 'aten.squeeze', 'aten.unsqueeze', 'aten.expand', 'aten.repeat', 'aten.slice', 'aten.cat',
        'aten.split_with_sizes', 'aten.constant_pad_nd', 'aten.pad', 'aten.upsample_nearest2d', 'aten.upsample_bilinear2d']
      arithmetic: "['aten.add', 'aten.sub', 'aten.mul', 'aten.div', 'aten.pow']"
      near: >-
        [t if static(t.numel == o.numel) and t.numel == o.numel else o for o in outputs for t in [origin(o, harmless)]]
      roots: >-
        [origin(origin(t, arithmetic), harmless) if t.producer is not None and t.producer.op in arithmetic
        and any(a.constant and a.low == a.high and a.low in [0, 1] for a in t.producer.args[:2]) else t for t in near]
      known: sorted([t.expression for t in roots + inputs])
      repeated: "[a for a, b in zip(known, known[1:]) if a == b]"
      suspects: "[[o, t.expression] for o, t in zip(outputs + inputs, roots + inputs) if t.expression in repeated]"
    when: >-
      any(a[1] == b[1] and a[0].name != b[0].name and a[0].shape == b[0].shape
      and (a[0].dtype in FLOATS) == (b[0].dtype in FLOATS) for a in suspects for b in suspects)
    verdict: repair
    reason: an output repeats an input or another output, so it gets an op of its own
    passes: {add: [coreml_rules::distinct_outputs]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2184"}]
    examples:
      - {call: "[[y, aten.clone(y)] for y in [aten.mul(x, 2)]]", x: "f32[4]", precision: fp16}
      - {call: "[aten.cos(aten.exp(x)), aten.cos(aten.exp(x))]", x: "f32[4]", precision: fp16}
      - {call: "[aten.mul(i, 1), aten.add(i, 2)]", i: "i32[4]"}
      - {call: "[aten.mul(aten.clone(x), 2), aten.mul(x, 3)]", x: "f32[4]", fires: false}

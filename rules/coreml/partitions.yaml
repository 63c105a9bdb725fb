# yaml-language-server: $schema=../../schema/rules.schema.json
# Requirements on a partition's inputs and outputs.
format: 3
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
    reason: its delegate would contain only assertions, and return nothing
    evidence: [{grade: reproduced}]
    examples:
      - {call: "[aten._assert_scalar(aten._local_scalar_dense(i) >= 0, 'negative'), aten.asinh(x)][1]", i: 3, x: "f32[2]"}
      - {call: "[aten._assert_scalar(aten._local_scalar_dense(i) >= 0, 'negative'), aten.sinh(x)][1]", i: 3, x: "f32[2]", fires: false}

  - id: constant-for-cpu-op
    summary: a value computed only from weights stays on the CPU with the op that uses it
    why: A delegate that only returns a weight costs a call, and hides the weight from the next partitioner.
    scope: boundary
    when: read_on_cpu and value.constant and node.has_kernel
    verdict: cpu
    reason: it only prepares the constant `{value.name}` for an op outside Core ML
    examples:
      - {call: "aten.fmod(x, aten.exp(c))", x: "f32[4]", c: "const f32[4]"}
      - {call: "aten.fmod(x, aten.exp(y))", x: "f32[4]", y: "f32[4]", fires: false}

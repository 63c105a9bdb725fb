# yaml-language-server: $schema=../../schema/rules.schema.json
# State that converts, and is reported to fail on a device.
format: 2
groups:
  # After the MIL passes, the result of one of these ops may be the same value as its operand.
  COPIES: [aten.clone, aten.alias, aten.detach, aten._to_copy, aten.copy, aten.slice, aten.slice_scatter, aten.view,
           aten.expand]
rules:
  - id: state-returned
    summary: a model that returns the same value that it writes to state is reported to crash as it loads
    scope: state
    applies: {ios: ">=18"}
    let:
      written: "[n for n in upstream(new_value, COPIES) if n.result.shape == buffer.shape]"
    when: >-
      in_one_partition
      and any(t.shape == buffer.shape and any(n in written for n in upstream(t, COPIES)) for t in outputs)
    verdict: cpu
    reason: a copy of its new value leaves the delegate too, which is reported to crash as the model loads
    help: Return something that is computed from the value, or read the buffer in a later call.
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/pull/2713"}]
    examples:
      - {call: "aten.clone(aten.add_(s, x))", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16}
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, fires: false}

  - id: state-returned-after-passes
    summary: the passes have made an output the same value that is written to state, which is reported to crash
    why: >-
      The rule state-returned detects copies. This rule covers ops that only the passes remove, such as a multiplication
      by 1.
    scope: mil
    before: saving
    ops: [mil.coreml_update_state]
    let:
      copy_ops: "['mil.cast', 'mil.identity']"
      source: origin(value, copy_ops)
    when: >-
      source.is_output
      or any(n.op in copy_ops and n.result.is_output for user in source.users for n in downstream(user, copy_ops))
    verdict: warn
    help: Return something else that is computed from the value, or pass take_over_mutable_buffer=False.
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/pull/2713"}]
    examples:
      - {call: "aten.mul(aten.add_(s, x), 1.0)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16}
      - {call: "aten.mul(aten.add_(s, x), 2.0)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, fires: false}

  - id: state-width
    summary: state whose last dim is not a multiple of 32 is reported to fail on the Neural Engine
    scope: mil
    before: saving
    ops: [mil.coreml_update_state]
    when: value.shape[-1] % 32 != 0 and node.compute_units in ['all', 'cpu_and_ne']
    verdict: warn
    reason: its state has a last size of {value.shape[-1]}, and only multiples of 32 are reported to run on the Neural Engine
    help: Pad the buffer's last dim, pass take_over_mutable_buffer=False, or use the compute units cpu_and_gpu.
    evidence:
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2631", note: "On an M4, 270 fails and 256 runs."}
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2553"}
    examples:
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[2,30] = 0.0", x: "f32[30]", precision: fp16}
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[3,64] = 0.0", x: "f32[64]", precision: fp16, fires: false}
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[30] = 0.0", x: "f32[30]", precision: fp16, compute_units: cpu_and_gpu, fires: false}

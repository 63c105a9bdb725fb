# yaml-language-server: $schema=../../schema/rules.schema.json
# State that converts, and is reported to fail on a device.
format: 3
groups:
  # After the MIL passes, the result of one of these ops may be the same value as its operand.
  COPIES: [aten.clone, aten.alias, aten.detach, aten._to_copy, aten.copy, aten.slice, aten.slice_scatter, aten.view,
           aten.expand]
let:
  allows_neural_engine: compute_units in ['all', 'cpu_and_ne']
  # At the CPU's rates for slow convolutions and for linear layers in ane/times.yaml, this much work takes less time than
  # a switch to the Neural Engine and back.
  is_small: flexibility == 'fixed' and partition_flops < 5e6 and partition_elements < 5e5
  may_reach_neural_engine: allows_neural_engine and flexibility != 'range' and not is_small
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
      or any(n.op in copy_ops and n.result.is_output and n.result.dtype != 'bool' for user in source.users for n in downstream(user, copy_ops))
    verdict: repair
    reason: the output is computed from the state's new value by an op of its own, since returning that value is reported to crash
    passes: {add: [coreml_rules::outputs_apart_from_state]}
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/pull/2713"}]
    examples:
      - {call: "aten.mul(aten.add_(s, x), 1.0)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16}
      - {call: "aten.mul(aten.add_(s, x), 2.0)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, fires: false}

  - id: state-width-in-program
    summary: state whose last dim is not a multiple of 32 is reported to fail on the Neural Engine, which its delegate may use
    scope: state
    applies: {ios: ">=18", precision: fp16}
    when: in_one_partition and buffer.rank > 0 and buffer.shape[-1] % 32 != 0 and may_reach_neural_engine
    verdict: cpu
    reason: its last size is {buffer.shape[-1]}, and only state in multiples of 32 is reported to run on the Neural Engine
    help: To save a copy on each call, pad the buffer's last dim, or use the compute units cpu_and_gpu.
    evidence: &width
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2631", note: "On an M4, 270 fails and 256 runs."}
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2553"}
    examples:
      - {call: &large "aten.mm(aten.add_(s, x), w)", s: "state f32[64,100] = 0.0", x: "f32[100]", w: "const f32[100,512]"}
      - {call: *large, s: "state f32[64,96] = 0.0", x: "f32[96]", w: "const f32[96,512]", fires: false}
      - {call: *large, s: "state f32[2,100] = 0.0", x: "f32[100]", w: "const f32[100,512]", fires: false}
      - {call: *large, s: "state f32[64,100] = 0.0", x: "f32[100]", w: "const f32[100,512]", compute_units: cpu_and_gpu, fires: false}

  - id: state-width
    summary: state whose last dim is not a multiple of 32 is reported to fail on the Neural Engine
    why: >-
      After state-width-in-program, this is left with the delegates that are too small for the Neural Engine, or have a
      range of sizes.
    scope: mil
    before: saving
    ops: [mil.coreml_update_state]
    when: value.shape[-1] % 32 != 0 and node.compute_units in ['all', 'cpu_and_ne']
    verdict: repair
    reason: >-
      its delegate's compute units leave out the Neural Engine, where state with a last size of {value.shape[-1]}, which
      is no multiple of 32, is reported to fail
    avoids: neural_engine
    evidence: *width
    examples:
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[2,30] = 0.0", x: "f32[30]", precision: fp16}
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[3,64] = 0.0", x: "f32[64]", precision: fp16, fires: false}
      - {call: "aten.cos(aten.add_(s, x))", s: "state f32[30] = 0.0", x: "f32[30]", precision: fp16, compute_units: cpu_and_gpu, fires: false}

  - id: state-count
    summary: a model with more than two states is reported to fail where the Neural Engine is allowed
    why: >-
      All its buffers stay in the program, since caches that are passed as inputs are reported to run. A delegate that
      would not use the Neural Engine anyway loses it instead, by state-count-small or state-with-range.
    scope: state
    applies: {ios: ">=18"}
    when: in_one_partition and partition_states > 2 and may_reach_neural_engine
    verdict: cpu
    reason: its delegate would have {partition_states} states, and more than two are reported to fail on the Neural Engine
    help: To save a copy on each call, pack the buffers into one or two, or use the compute units cpu_and_gpu.
    evidence: &count
      - grade: reported
        source: https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/MLSTATE_PATTERN.md
        note: The compute plan shows the Neural Engine, and the prediction then fails. One or two packed states run.
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/19635"}
    examples:
      - {call: &three "aten.cos(aten.add_(s, aten.add_(t, aten.add_(u, x))))", s: &wide "state f32[65536] = 0.0", t: *wide, u: *wide, x: "f32[65536]", precision: fp16}
      - {call: *three, s: *wide, t: *wide, u: "state f32[65536] = 1.0", x: "f32[65536]", precision: fp16, fires: false}
      - {call: *three, s: *wide, t: *wide, u: *wide, x: "f32[65536]", precision: fp16, compute_units: cpu_and_gpu, fires: false}
      - {call: *three, s: &state "state f32[32] = 0.0", t: *state, u: *state, x: "f32[32]", precision: fp16, fires: false}

  - id: state-count-small
    summary: a small model with more than two states keeps them, and gives up a Neural Engine that it would not use
    why: After state-count, this is left with the delegates that are too little work for the Neural Engine.
    scope: mil
    before: saving
    ops: [mil.coreml_update_state]
    when: node.states > 2 and node.flexibility != 'range' and node.compute_units in ['all', 'cpu_and_ne']
    verdict: repair
    reason: its delegate's compute units leave out the Neural Engine, where more than two states are reported to fail
    avoids: neural_engine
    evidence: *count
    examples:
      - {call: *three, s: *state, t: *state, u: *state, x: "f32[32]", precision: fp16}
      - {call: *three, s: *state, t: *state, u: "state f32[32] = 1.0", x: "f32[32]", precision: fp16, fires: false}
      - {call: *three, s: *state, t: *state, u: *state, x: "f32[32]", precision: fp16, compute_units: cpu_and_gpu, fires: false}

  - id: state-with-range
    summary: a model with state and a range of sizes is reported not to load where the Neural Engine is allowed
    why: Core ML keeps a model with a range of sizes off the Neural Engine anyway, so nothing is lost.
    scope: mil
    before: saving
    ops: [mil.coreml_update_state]
    when: node.flexibility == 'range' and node.compute_units in ['all', 'cpu_and_ne']
    verdict: repair
    reason: >-
      its delegate's compute units leave out the Neural Engine, with which a model that has state and a range of sizes is
      reported not to load
    avoids: neural_engine
    evidence:
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2325", note: It loads with cpu_and_gpu.}
      - {grade: reported, source: "https://github.com/huggingface/swift-chat/issues/31"}
    examples:
      - {call: &summed "aten.cos(aten.add_(s, aten.sum(x, [0])))", s: *state, x: "f32[2..9,32]", precision: fp16}
      - {call: *summed, s: *state, x: "f32[4,32]", precision: fp16, fires: false}
      - {call: *summed, s: *state, x: "f32[2..9,32]", precision: fp16, compute_units: cpu_and_gpu, fires: false}

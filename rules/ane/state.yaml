# yaml-language-server: $schema=../../schema/rules.schema.json
# Core ML state on the Neural Engine.
format: 3
rules:
  - id: ane-slice-update
    summary: slice_update is reported to reach the Neural Engine only when its result goes straight into state
    scope: mil
    ops: [mil.slice_update]
    when: result.is_output or any(user.op != 'mil.coreml_update_state' for user in result.users)
    verdict: warn
    help: Keep the tensor as a buffer, write to it in place, and read the buffer afterwards.
    evidence:
      - grade: reported
        source: https://github.com/Anemll/Anemll/blob/facdc6261df037f3f94f80b579af1b6e4c6f9a81/tests/dev/MB_GRAPH_ISSUES.md
    examples:
      - {call: "aten.slice_scatter(x, v, 0, 0, 2)", x: "f32[4]", v: "f32[2]"}
      - {call: "aten.relu(aten.index_put_(s, [None, i], v))", s: "state f32[2,4] = 0.0", i: [1], v: "f32[2,1]", fires: false}

  - id: ane-eligible-state
    summary: reading float16 state, updating a slice of it and writing it back is reported to run on the Neural Engine
    why: The reported update is at a position that comes in as int32.
    scope: mil
    ops: [mil.read_state, mil.slice_update, mil.coreml_update_state]
    when: >-
      result.dtype == 'float16' and (node.op != 'mil.slice_update'
      or not result.is_output and all(user.op == 'mil.coreml_update_state' for user in result.users))
    verdict: eligible
    overrules: [ane-int32]
    evidence:
      - grade: reported
        source: https://github.com/Anemll/Anemll/blob/facdc6261df037f3f94f80b579af1b6e4c6f9a81/tests/dev/MB_GRAPH_ISSUES.md
    examples:
      - {call: "aten.relu(aten.add_(s, v))", s: "state f32[2,32] = 0.0", v: "f32[2,32]"}
      - {call: "mil.slice_update(x=x, update=v, begin=[0], end=[2])", x: "f16[4]", v: "f16[2]", fires: false}

  - id: ane-state-count
    summary: a model with three or more states is reported to fail where the Neural Engine is allowed
    why: >-
      Its compute plan puts every op on the Neural Engine, and the prediction then fails. One other project first ran 48
      states, and later reported that none ran.
    scope: mil
    ops: ["*"]
    when: node.states > 2 and node.compute_units in ['all', 'cpu_and_ne']
    verdict: not_ane
    reason: >-
      the model has {node.states} states, and one with more than 2 is reported to fail on an iPhone 17 Pro unless its
      compute units leave out the Neural Engine
    help: Pack the states into one or two, or pass them as inputs and outputs.
    evidence:
      - grade: reported
        source: https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/MLSTATE_PATTERN.md
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/19635"}
    examples:
      - {call: &three "[mil.read_state(input=s) for s in [a, b, c]]", a: "state f16[32]", b: "state f16[32]", c: "state f16[32]"}
      - {call: *three, a: "state f16[32]", b: "state f16[32]", c: "state f16[32]", compute_units: cpu_and_gpu, fires: false}
      - {call: "[mil.read_state(input=s) for s in [a, b]]", a: "state f16[32]", b: "state f16[32]", fires: false}

  - id: ane-state-with-range
    summary: a model with state and a range of sizes is reported not to load where the Neural Engine is allowed
    scope: mil
    ops: ["*"]
    when: node.states > 0 and node.flexibility == 'range' and node.compute_units in ['all', 'cpu_and_ne']
    verdict: not_ane
    reason: >-
      the model has state and a range of sizes, and such a model is reported not to load on an M5 Pro unless its compute
      units leave out the Neural Engine
    help: Export with fixed input sizes, or pass the state as inputs and outputs.
    evidence:
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2325"}
      - {grade: reported, source: "https://github.com/huggingface/swift-chat/issues/31"}
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/c8d5ab14beed81b184409abde1fdfe9b254feb84/models/llm/qwen3-0.6b/coreml/README.md
        note: An M5 Pro with macOS 26. That model also has more than two states.
    examples:
      - {call: &sum "mil.add(x=mil.read_state(input=s), y=x)", s: "state f16[32]", x: "f16[2..9,32]"}
      - {call: *sum, s: "state f16[32]", x: "f16[2,32]", fires: false}
      - {call: "mil.relu(x=x)", x: "f16[2..9,32]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Updates of Core ML state.
format: 2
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

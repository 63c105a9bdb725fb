# yaml-language-server: $schema=../../schema/rules.schema.json
# Gathers on the Neural Engine. docs/gather.md tells the whole story.
format: 1
rules:
  - id: gather-long-index
    summary: a gather with an index of more than 9 entries is reported not to reach the Neural Engine
    why: >-
      From iOS 18, coremltools moves a constant of 10 or more integers from the program to the weight file. That
      boundary matches the report, but no device has confirmed it as the cause.
    ops: [aten.index, aten._unsafe_index, aten.index_select, aten.embedding]
    applies: {ios: ">=18"}
    let:
      given: "[i for i in (indices if is_list(indices) else [index if indices is None else indices]) if i is not None]"
      axis: "[d for d in range(len(indices)) if indices[d] is not None][0] if is_list(indices) else dim or 0"
      entries: max(i.numel for i in given)
      stored: len(given) == 1 and given[0].constant
      listed: given[0].values
      is_run: >-
        static(listed) and listed[1] > listed[0] >= 0
        and all(b - a == listed[1] - listed[0] for a, b in zip(listed, listed[1:]))
      # 64 gathers of 9 entries.
      fixable: entries <= 576 or is_run
    when: >-
      any(i.dtype != 'bool' and i.numel > 9 for i in given) and not all(t.constant for t in inputs)
    cases:
      constant:
        when: stored and fixable
        reason: the index has {entries} entries; in one report 9 were eligible for the Neural Engine and 10 were not
        help: fix=True splits it into gathers of at most 9 entries, or a slice if it is a run.
        convert: gather_in_pieces(args[0], given[0], axis, 9)
      too-long:
        when: stored and not fixable
        reason: the index has {entries} entries, too long for fix=True, which makes at most 64 gathers of 9
        help: Reorder the data so that the index is a run, or lower for iOS 17.
      other:
        when: not stored
        reason: >-
          the index has {entries} entries; the one report of a limit of 9 was for a single constant index, and
          `engine ane` judges this gather by its index type
        help: fix=True splits only a single constant index. Look embeddings up before the model, where that is possible.
    converted:
      ops: [mil.gather]
      when: indices.constant and indices.in_weight_file
      reason: >-
        the index has {indices.numel} entries and is stored in the weight file; in one report 9 were eligible and 10
        were not
    verdict: not_ane
    help: A constant index can be split by fix=True into gathers of at most 9 entries.
    evidence:
      - grade: reported
        source: ExecuTorch issue "Simple indexing prevents ios18.gather from being schedule-able on the ANE"
        note: One Xcode performance report, on an iPhone 15 Pro.
    examples:
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[10] = [3, 1, 4, 1, 5, 9, 2, 6, 5, -3]", fires: constant}
      - {call: "aten.index_select(x, 1, aten.arange(0, 20, 2))", x: "f32[2,20]", fires: constant}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[600]", fires: too-long}
      - {call: "aten.embedding(w, i)", w: "const f32[20,2]", i: "i64[10]", fires: other}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[9]", fires: false, near: [constant, too-long]}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[10]", target: 17, fires: false, near: constant}
      - {call: "aten.embedding(w, i)", w: "const f32[20,2]", i: "i64[9]", fires: false, near: other}

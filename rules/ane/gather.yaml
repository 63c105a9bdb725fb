# yaml-language-server: $schema=../../schema/rules.schema.json
# Gathers on the Neural Engine. docs/gather.md has the details.
format: 3
rules:
  - id: gather-long-index
    summary: a gather with a constant index of more than 9 entries is reported not to reach an A17 Pro's Neural Engine
    why: >-
      From iOS 18, coremltools moves a constant of 10 or more integers from the program to the weight file. That
      boundary matches the report, but an M4 with macOS 27 accepts such an index, so the cause must be in the chip or
      the OS.
    ops: [aten.index, aten._unsafe_index, aten.index_select, aten.embedding]
    applies: {ios: ">=18", chip: "<M4", os: "<27"}
    let:
      given: "[i for i in (indices if is_list(indices) else [index if indices is None else indices]) if i is not None]"
      axis: "[d for d in range(len(indices)) if indices[d] is not None][0] if is_list(indices) else dim or 0"
      entries: given[0].numel
      positions: given[0].values
      evenly_spaced: >-
        static(positions) and positions[1] > positions[0] >= 0
        and all(b - a == positions[1] - positions[0] for a, b in zip(positions, positions[1:]))
      # The fix emits at most 64 gathers of 9 entries each.
      fixable: entries <= 576 or evenly_spaced
    when: >-
      len(given) == 1 and given[0].constant and given[0].dtype != 'bool' and entries > 9
      and not all(t.constant for t in inputs)
    cases:
      constant:
        when: fixable
        reason: the index has {entries} entries; on one iPhone 15 Pro, 9 were eligible for the Neural Engine and 10 were not
        help: fix=True splits it into gathers of at most 9 entries, or uses one slice if the indices are evenly spaced.
        convert: gather_in_pieces(args[0], given[0], axis, 9)
      too-long:
        when: not fixable
        reason: >-
          the index has {entries} entries, and one iPhone 15 Pro accepted only 9; that is too long for fix=True, which
          makes at most 64 gathers
        help: Reorder the data so that the indices are evenly spaced, or lower for iOS 17.
    converted:
      ops: [mil.gather]
      when: indices.constant and indices.in_weight_file
      reason: >-
        the index has {indices.numel} entries and is stored in the weight file; on one iPhone 15 Pro, 9 were eligible
        and 10 were not
    verdict: not_ane
    fixed: its index of {entries} entries is cut into gathers of at most 9, which one iPhone 15 Pro accepted
    help: A constant index can be split by fix=True into gathers of at most 9 entries.
    evidence:
      - grade: reported
        source: ExecuTorch issue "Simple indexing prevents ios18.gather from being schedule-able on the ANE"
        note: One Xcode performance report, on an iPhone 15 Pro.
    examples:
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[10] = [3, 1, 4, 1, 5, 9, 2, 6, 5, -3]", fires: constant}
      - {call: "[aten.index_select(x, 0, aten.arange(0, 20, 2)), aten.embedding(x, aten.arange(10))]", x: "f32[20,2]", fires: constant}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[600]", fires: too-long}
      - {call: "aten.embedding(w, i)", w: "const f32[20,2]", i: "i64[10]", fires: false, near: constant}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[9]", fires: false, near: constant}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[600]", target: 17, fires: false, near: too-long}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[10]", target: 17, fires: false, near: constant}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[10]", chip: M4, fires: false, near: constant}

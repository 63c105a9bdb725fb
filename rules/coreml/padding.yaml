# yaml-language-server: $schema=../../schema/rules.schema.json
# Padding.
format: 3
groups:
  # coremltools follows the known elements of a small tensor through these.
  TRACED_MOVES: [aten.view, aten.permute, aten.transpose, aten.unsqueeze, aten.squeeze, aten.slice, aten.select,
                 aten.clone, aten.alias]
rules:
  - id: constant-pad
    summary: MIL's pad takes only floats and amounts of 0 or more, and the converter needs them at export
    ops: [aten.constant_pad_nd, aten.pad]
    when: mode in [None, 'constant']
    cases:
      exact:
        when: static(pad) and (self.dtype not in FLOATS or any(p < 0 for p in pad))
        reason: padded by slicing and concatenating
        convert: pad_exactly(self, pad, value or 0)
      dynamic:
        when: not static(pad) and self.dtype in FLOATS
        reason: the amounts are passed at run time
        convert: pad_at_run_time(self, pad, value or 0)
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2654"}]
    examples:
      - {call: "aten.constant_pad_nd(x, [1, -1, -1, 2], 0.5)", x: "f32[3,4]", fires: exact}
      - {call: "aten.constant_pad_nd(x, [1, 1])", x: [[4097, 70001]], precision: fp16, fires: exact}
      - {call: "aten.gt(aten.constant_pad_nd(aten._to_copy(x, dtype='uint8'), [1, 2]), 1)", x: [[1.0, 3.0]], fires: exact}
      - {call: "aten.constant_pad_nd(x, [0, 12 - x.shape[1]])", x: "f32[2,4..9]", fires: dynamic}
      - {call: "aten.constant_pad_nd(x, [1, 1])", x: "f32[2,4..9]", fires: false, near: [exact, dynamic]}

  - id: dynamic-pad
    summary: pad amounts known only at run time convert only for floats, and only if they cannot be negative
    ops: [aten.constant_pad_nd, aten.pad]
    let:
      is_negative: any(p < 0 for p in pad)
    when: mode in [None, 'constant'] and not static(pad) and (self.dtype not in FLOATS or not static(is_negative) or is_negative)
    verdict: cpu
    fixed: converted as a gather, since MIL's pad does not take the run-time amounts {pad}
    reason: the amounts {pad} are known only at run time, and MIL pads so only floats, by amounts that cannot be negative
    help: fix=True keeps it in Core ML, as a gather. For floats, an amount such as `-n % 4` is known not to be negative.
    replace: pad_by_gather(self, pad, value)
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2654"}]
    examples:
      - {call: "aten.constant_pad_nd(x, [0, 12 - x.shape[1]])", x: "i64[2,4..9]"}
      - {call: "aten.constant_pad_nd(x, [0, 3 - x.shape[1]], -inf)", x: "i64[2,4..9]"}
      - {call: "aten.constant_pad_nd(x, [0, 3 - x.shape[1]], -1e9)", x: "f16[2,4..9]"}
      - {call: "aten.pad(x, [x.shape[1] - 6, 7 - x.shape[1], 1, 0], 'constant', 0.5)", x: "f32[2,4..9]"}
      - {call: "aten.constant_pad_nd(x, [0, 12 - x.shape[1]])", x: "f32[2,4..9]", fires: false}

  - id: pad-mode
    summary: >-
      MIL's reflect and replicate padding supports only floats, non-negative amounts and the last two axes, and MIL has
      no circular padding
    ops: [aten.pad, aten.reflection_pad1d, aten.reflection_pad2d, aten.replication_pad1d, aten.replication_pad2d]
    let:
      amounts: padding if pad is None else pad
    when: mode != 'constant'
    cases:
      unsupported:
        when: mode == 'circular' or not static(amounts) or any(p < 0 for p in amounts) or self.dtype not in FLOATS
      three-axes:
        when: mode in ['reflect', 'replicate'] and any(p != 0 for p in amounts[4:])
        reason: padding of this kind on three axes converts, and Core ML is reported to reject the model
    verdict: decompose
    evidence:
      - {grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11710"}
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/11708"}
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/11709"}
    examples:
      - {call: "aten.pad(x, [1, 2], 'circular')", x: "f32[1,2,5]", fires: unsupported}
      - {call: "aten.pad(x, [1, 1, 1, 1, 1, 1], 'reflect')", x: "f32[1,1,3,3,3]", fires: three-axes}
      - {call: "aten.pad(x, [1, 1, 1, 1], 'reflect')", x: "f32[1,2,3,3]", fires: false, near: [unsupported, three-axes]}

  - id: known-part-of-join
    summary: a slice of the constant part of a small join is an array of objects, which crashes later converters
    why: coremltools traces a concat element by element if each run-time operand has at most 10.
    ops: [aten.slice, aten.select, aten.split_with_sizes, aten.constant_pad_nd, aten.pad]
    let:
      is_traced: >-
        [any(t.constant for t in n.inputs) and all(t.constant or static(t.numel) and t.numel <= 10 for t in n.inputs)
        or n.op != 'aten.cat' and static(n.inputs[0].numel) and n.inputs[0].numel <= 10
        for n in upstream(self, TRACED_MOVES) if n.op in ['aten.cat', 'aten.constant_pad_nd', 'aten.pad']]
    when: >-
      self.dtype in FLOATS and not self.constant and static(self.numel)
      and (any(is_traced) if pad is None else self.numel <= 10 and static(pad) and min(pad + [0]) < 0 < max(pad + [0]))
    verdict: repair
    reason: its constant result is given a dtype, since later converters crash on an array of objects
    convert: typed(stock())
    evidence: [{grade: reproduced}]
    examples:
      - call: >-
          [aten.sin(part) for y in [aten.cat([c, x], 1)]
          for part in [aten.slice(y, 1, 0, 1), aten.select(y, 1, 1), aten.split_with_sizes(y, [2, 1], 1)[0]]]
        x: f32[2,1]
        c: const f32[2,2]
      - {call: "[aten.sin(aten.constant_pad_nd(x, [1, -1], 0.5)), aten.pad(x, [1, -1])]", x: "f32[2,1]"}
      - {call: "aten.slice(aten.cat([c, x], 1), 1, 0, 1)", x: "f32[2,6]", c: "const f32[2,2]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# A rewrite that has been timed on a Neural Engine. split_kernels.yaml says why it runs before this pass.
format: 2
rules:
  - id: split-contraction
    summary: the Neural Engine reads a weight slowly when each core's share of it is close to a multiple of 1 MiB
    why: >-
      The output channels are distributed over 16 cores, and each core reads the full summed axis for its channels.
      Prefetching stalls when a core's share is within 16 KiB of a multiple of 1 MiB. On an M4, one token of a synthetic
      Llama-1B made of convolutions ran 2.41 times as fast with those layers split. Linear and matmul are assumed to
      behave the same. The CPU and the GPU have no such stall, and on them splitting has a small cost.
    scope: mil
    before: common::add_fp16_cast
    ops: [mil.linear, mil.matmul, mil.conv]
    applies: {precision: fp16}
    let:
      size: factor.shape[summed_axis_of_factor]
      outputs: result.shape[1 if node.op == 'mil.conv' else -1]
      # The bytes of float16 weight that one core reads for one entry of the summed axis.
      entry_bytes: 2 * -(-outputs // 16) * prod(factor.shape[2:])
      # Candidate splits, with the fewest parts first. The first candidate does not split at all. The slack of 127 lets
      # long parts end on aligned boundaries.
      splits: "[spans(size, -(-size // count) + (127 if size > 1024 else 0)) for count in range(1, 9)]"
      stall_free: >-
        [split for split in splits
         if all((b - a) * entry_bytes < 16384 or 16384 <= (b - a) * entry_bytes % 1048576 <= 1032192
        for a, b in split)]
      parts: stall_free[0]
    when: >-
      factor.numel > 16384 and factor.known and (groups.value == 1 if node.op == 'mil.conv' else factor.rank == 2)
      and size * entry_bytes > 1032192 and may_sum_in_parts and len(stall_free) > 0 and len(parts) > 1
    reason: >-
      each core of a Neural Engine reads {size * entry_bytes // 1024} KiB of its weight, which took an M4 up to twice
      as long as reading it in {len(parts)} parts
    cases:
      layer:
        ops: [mil.linear, mil.conv]
        replace: >-
          added([stock(x=part(x, summed_axis, a, b), weight=part(weight, 1, a, b), bias=None if a else bias)
          for a, b in parts])
      matmul:
        ops: [mil.matmul]
        replace: >-
          added([stock(x=part(x, summed_axis, a, b), y=part(y, summed_axis_of_factor, a, b)) for a, b in parts])
    verdict: warn
    fixed: its weight is read in {len(parts)} parts, which took an M4 as little as half the time
    help: >-
      fix=True splits the summed axis, as pull request 110 of kasper0406/stablehlo-coreml does. The timing is from
      there.
    assumes: {steps_fit: true}
    evidence:
      - grade: measured
        source: https://github.com/kasper0406/stablehlo-coreml/pull/110
        note: 1x1 convolutions on an M4, one token at a time.
    examples:
      - {call: "aten.conv1d(x, w, b)", x: "f32[1,34952,15]", w: "const f32[1,34952,15]", b: "const f32[1]", fires: layer}
      - {call: "mil.linear(x=x, weight=w)", x: "f32[1,524288]", w: "const f32[1,524288]", fires: layer}
      - {call: "mil.matmul(x=x, y=w)", x: "f32[1,262144]", w: "const f32[262144,17]", fires: matmul}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,35600,15]", w: "const f32[1,35600,15]", fires: false, near: layer}
      - {call: "mil.matmul(x=x, y=w)", x: "f32[1,270000]", w: "const f32[270000,17]", fires: false, near: matmul}
      - {call: "mil.matmul(x=x, y=w)", x: "i64[1,262144]", w: "const i64[262144,17]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# A rewrite that has been timed on a Neural Engine. split_kernels.yaml says why it guards this pass.
format: 2
rules:
  - id: split-contraction
    summary: the Neural Engine reads a weight slowly when each core's share of it is close to a multiple of 1 MiB
    why: >-
      The outputs are dealt out to 16 cores, and each reads the whole summed axis for its own. Within 16 KiB of a
      multiple of 1 MiB, its prefetching stalls. On an M4, one token of a synthetic Llama-1B made of convolutions ran
      2.41 times as fast with those layers split. Linear and matmul are taken to behave alike. The CPU and the GPU have
      no such stall, and there the parts are a small cost.
    scope: mil
    before: common::add_fp16_cast
    ops: [mil.linear, mil.matmul, mil.conv]
    applies: {precision: fp16}
    let:
      size: factor.shape[summed_axis_of_factor]
      outputs: result.shape[1 if node.op == 'mil.conv' else -1]
      # In bytes of float16, for one core and one entry of the summed axis.
      entry: 2 * -(-outputs // 16) * prod(factor.shape[2:])
      # Ways to cut it, the fewest parts first. The first leaves it whole, and the slack lets long parts end evenly.
      ways: "[spans(size, -(-size // count) + (127 if size > 1024 else 0)) for count in range(1, 9)]"
      clear: >-
        [way for way in ways if all((b - a) * entry < 16384 or 16384 <= (b - a) * entry % 1048576 <= 1032192
        for a, b in way)]
      parts: clear[0]
    when: >-
      factor.numel > 16384 and factor.known and (groups.value == 1 if node.op == 'mil.conv' else factor.rank == 2)
      and size * entry > 1032192 and worth_splitting and len(clear) > 0 and len(parts) > 1 and not factor_is_tied
    reason: >-
      each core of a Neural Engine reads {size * entry // 1024} KiB of its weight, which took an M4 up to twice as long
      as reading it in {len(parts)} parts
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
    help: fix=True splits the summed axis, as pull request 110 of kasper0406/stablehlo-coreml does and times.
    evidence:
      - grade: measured
        source: https://github.com/kasper0406/stablehlo-coreml/pull/110
        note: 1x1 convolutions on an M4, one token at a time.
    examples:
      - {call: "aten.conv1d(x, w, b)", x: "f32[1,34952,15]", w: "const f32[1,34952,15]", b: "const f32[1]", fires: layer}
      - {call: "mil.matmul(x=x, y=w)", x: "f32[1,262144]", w: "const f32[262144,17]", fires: matmul}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,34400,15]", w: "const f32[1,34400,15]", fires: false, near: layer}
      - {call: "mil.matmul(x=x, y=w)", x: "f32[1,262144]", w: "const f32[262144,16]", fires: false, near: matmul}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Norms that a model spells out, whose squares overflow float16 from 256 on.
format: 3
patterns:
  SQUARES: x ** 2 | x * x | square(x)
  MEAN_SQUARE: mean(SQUARES, dims, True)
  INVERSE_ROOT: rsqrt(MEAN_SQUARE + eps) | (MEAN_SQUARE + eps) ** -0.5
  SUMMED_SQUARES: (spread := sum(SQUARES, dims, _) | mean(SQUARES, dims, _))
  ANY_VARIANCE: (spread := var(x, dims, correction=_, keepdim=_) | var(x, dims, unbiased=_, keepdim=_))
  CENTERED: x - mean(x, dims, True)
  VARIANCE: mean(CENTERED ** 2, dims, True) | var(x, dims, unbiased=False, keepdim=True) | var(x, dims, correction=0, keepdim=True)
let:
  # For these patterns: the dims counted from the end, and whether they are the last ones.
  dims_from_end: sorted([d % x.rank - x.rank for d in dims])
  is_plain_norm: >-
    x.rank > 0 and is_list(dims) and len(dims) > 0 and dims_from_end == range(-len(dims), 0)
    and static(x.shape[-len(dims):]) and x.dtype in FLOATS and not x.constant
    and eps.constant and eps.rank == 0 and 0 <= eps.value < 65504
rules:
  - id: rms-norm-by-hand
    summary: an RMS norm that is written out squares its input, which overflows float16 from 256 on
    why: root-of-squares would repair it too, but as one op it is recognizable, and the rules for rms_norm apply to it.
    applies: {precision: fp16}
    match: [x * INVERSE_ROOT, x / sqrt(MEAN_SQUARE + eps)]
    when: is_plain_norm
    verdict: repair
    reason: made one rms_norm, which divides by the peak first
    replace: aten.rms_norm(x, x.shape[-len(dims):], None, float(eps.value))
    examples:
      - {call: "aten.mul(x, aten.rsqrt(aten.add(aten.mean(aten.pow(x, 2), [-1], True), 1e-6)))", x: [[900.0, -3.0], [0.01, 0.0]]}
      - {call: "aten.div(x, aten.sqrt(aten.add(aten.mean(aten.mul(x, x), [1], True), 1e-6)))", x: [[900.0, -3.0]]}
      - {call: "aten.mul(x, aten.pow(aten.add(aten.mean(aten.square(x), [1], True), 1e-6), -0.5))", x: [[900.0, -3.0]]}
      - {call: "aten.mul(x, aten.rsqrt(aten.add(aten.mean(aten.abs(x), [-1], True), 1e-6)))", x: "f32[2,4]", fires: false}

  - id: layer-norm-by-hand
    summary: a layer norm that is written out squares its input, and coremltools fuses only some spellings
    applies: {precision: fp16}
    match: [CENTERED * rsqrt(VARIANCE + eps), CENTERED / sqrt(VARIANCE + eps)]
    when: is_plain_norm
    verdict: repair
    reason: made one layer_norm
    replace: aten.layer_norm(x, x.shape[-len(dims):], None, None, float(eps.value))
    examples:
      - call: aten.mul(aten.sub(x, aten.mean(x, [-1], True)), aten.rsqrt(aten.add(aten.var(x, [-1], False, True), 1e-5)))
        x: [[900.0, -3.0, 40.0]]
      - call: >-
          aten.div(aten.sub(x, aten.mean(x, [1], True)), aten.sqrt(aten.add(aten.var(x, [1], correction=0, keepdim=True), 0.1)))
        x: [[900.0, -3.0, 40.0]]
      - call: >-
          [aten.div(c, aten.sqrt(aten.add(aten.mean(aten.pow(c, 2), [1], True), 1e-5)))
          for c in [aten.sub(x, aten.mean(x, [1], True))]]
        x: [[900.0, -3.0, 40.0]]
      - {call: "aten.mul(aten.sub(x, aten.mean(x, [-1], True)), x)", x: "f32[2,4]", fires: false}

  - id: root-of-squares
    summary: the root of a sum of squares fits in float16 long after the squares themselves have overflowed
    why: This rule covers every other norm, such as one over channels, or one whose input is weighted first.
    applies: {precision: fp16}
    through: [aten.unsqueeze]
    let:
      axes: dims if is_list(dims) and len(dims) > 0 else range(x.rank)
      epsilon: 0.0 if eps is None else float(eps.value)
      is_mean: spread.producer.op == 'aten.mean'
    when: >-
      x.rank > 0 and x.dtype in FLOATS and not x.constant and argument(spread.producer, 'self').rank == x.rank
      and (eps is None or eps.constant and eps.rank == 0 and 0 <= eps.value < 65504)
    cases:
      root:
        match: [sqrt(SUMMED_SQUARES + eps | SUMMED_SQUARES), (SUMMED_SQUARES + eps | SUMMED_SQUARES) ** 0.5]
        replace: root_of_squares(x, axes, epsilon, spread, is_mean=is_mean, inverse=False)
      inverse:
        match: [rsqrt(SUMMED_SQUARES + eps | SUMMED_SQUARES), (SUMMED_SQUARES + eps | SUMMED_SQUARES) ** -0.5]
        replace: root_of_squares(x, axes, epsilon, spread, is_mean=is_mean, inverse=True)
        assumes: {clamps_from: 58000}
      deviation:
        match: [sqrt(ANY_VARIANCE + eps | ANY_VARIANCE), (ANY_VARIANCE + eps | ANY_VARIANCE) ** 0.5]
        replace: root_of_variance(x, axes, epsilon, spread, inverse=False)
      inverse-deviation:
        match: [rsqrt(ANY_VARIANCE + eps | ANY_VARIANCE), (ANY_VARIANCE + eps | ANY_VARIANCE) ** -0.5]
        replace: root_of_variance(x, axes, epsilon, spread, inverse=True)
        assumes: {clamps_from: 58000}
    verdict: repair
    reason: its operand is divided by its peak before it is squared
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.pow(aten.sum(aten.pow(x, 2), [-1]), 0.5)", x: [[900.0, 300.0], [0.0, 0.0]], fires: root}
      - {call: "aten.sqrt(aten.add(aten.sum(aten.mul(x, x), [0]), 0.5))", x: "f32[70000] = 0.01", fires: root}
      - call: aten.mul(x, aten.rsqrt(aten.add(aten.sum(aten.mul(x, x), [0], True), 1e-12)))
        x: [[900.0, 0.0], [3.0, 0.0]]
        fires: inverse
      - {call: "aten.mul(x, aten.rsqrt(aten.add(aten.sum(aten.mul(x, x), [0]), 1e-12)))", x: "f32[2..8] = 0.0", fires: inverse}
      - call: >-
          [aten.mul(x, aten.rsqrt(aten.add(aten.unsqueeze(aten.var(x, [-1]), -1), 1e-12))),
          aten.sqrt(aten.add(aten.var(x, [1], correction=0), 0.1))]
        x: [[900.0, 0.0, 5.0], [0.0, 0.0, 0.0]]
        fires: [deviation, inverse-deviation]
      - {call: "aten.sqrt(aten.var(x, [0]))", x: [60000.0, 60000.0, 60000.0, 0.0, -60000.0], fires: deviation}
      - call: >-
          [[aten.sqrt(s), aten.rsqrt(s)]
          for s in [aten.sum(aten.mul(aten.unsqueeze(x, 1), aten.unsqueeze(x, 2)), [1, 2]), aten.add(aten.var(x, [1]), y)]]
        x: f32[2,2] = [1.0, 2.0, 3.0, 5.0]
        y: [1.0, 2.0]
        fires: false
        near: [root, inverse, deviation, inverse-deviation]

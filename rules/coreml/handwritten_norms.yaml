# yaml-language-server: $schema=../../schema/rules.schema.json
# Norms that a model spells out, whose squares overflow float16 from 256 on.
format: 2
patterns:
  SQUARES: x ** 2 | x * x | square(x)
  MEAN_SQUARE: mean(SQUARES, dims, True)
  INVERSE_ROOT: rsqrt(MEAN_SQUARE + eps) | (MEAN_SQUARE + eps) ** -0.5
  # Any sum that grows with the square of x.
  SPREAD: >-
    mean(SQUARES, dims, _) | (total := sum(SQUARES, dims, _))
    | (variance := var(x, dims, correction=correction, keepdim=_) | var(x, dims, unbiased=unbiased, keepdim=_))
  CENTERED: x - mean(x, dims, True)
  VARIANCE: mean(CENTERED ** 2, dims, True) | var(x, dims, False, True) | var(x, dims, correction=0, keepdim=True)
let:
  # For these patterns: the dims counted from the end, and whether they are the last ones.
  dims_from_end: sorted([d % x.rank - x.rank for d in dims])
  is_plain_norm: >-
    is_list(dims) and len(dims) > 0 and dims_from_end == range(-len(dims), 0) and static(x.shape[-len(dims):])
    and x.dtype in FLOATS and not x.constant and eps.constant and eps.rank == 0 and eps.value >= 0
rules:
  - id: rms-norm-by-hand
    summary: an RMS norm that is written out squares its input, which overflows float16 from 256 on
    why: root-of-squares would mend it too. As one op, it shows as what it is and takes other rules for rms_norm.
    applies: {precision: fp16}
    match: [x * INVERSE_ROOT, x / sqrt(MEAN_SQUARE + eps)]
    when: is_plain_norm
    verdict: repair
    reason: made one rms_norm, which divides by the peak first
    replace: aten.rms_norm(x, x.shape[-len(dims):], None, float(eps.value))
    examples:
      - {call: "aten.mul(x, aten.rsqrt(aten.add(aten.mean(aten.pow(x, 2), [-1], True), 1e-6)))", x: [[900.0, -3.0], [0.01, 0.0]]}
      - {call: "aten.div(x, aten.sqrt(aten.add(aten.mean(aten.mul(x, x), [1], True), 1e-6)))", x: [[900.0, -3.0]]}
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
      - {call: "aten.mul(aten.sub(x, aten.mean(x, [-1], True)), x)", x: "f32[2,4]", fires: false}

  - id: root-of-squares
    summary: the root of a sum of squares is in float16's range long after the squares have left it
    why: This is for every other norm, such as one over channels, or one whose input is weighted first.
    applies: {precision: fp16}
    through: [aten.unsqueeze]
    let:
      axes: dims if is_list(dims) and len(dims) > 0 else range(x.rank)
      given: aten._to_copy(x, dtype='float32')
      # A variance squares what is left once the mean is taken away.
      deviation: given - aten.mean(given, axes, True) if variance is not None else given
      root_eps: 0.0 if eps is None else float(eps.value) ** 0.5
      peak: aten.clamp(aten.amax(abs(deviation), axes, True), max(root_eps, 1e-4))
      scaled: deviation / peak
      spread: >-
        aten.var(scaled, axes, correction=correction if unbiased is None else int(unbiased), keepdim=True)
        if variance is not None
        else aten.sum(scaled * scaled, axes, True) if total is not None else aten.mean(scaled * scaled, axes, True)
      inside: spread + aten.square(root_eps / peak) if root_eps else spread
      kept: "[1 if d in [a % x.rank for a in axes] else x.shape[d] for d in range(x.rank)]"
      is_kept: result.shape == kept
    when: >-
      x.rank > 0 and x.dtype in FLOATS and not x.constant and (is_kept or static(result.shape))
      and (eps is None or eps.constant and eps.rank == 0 and eps.value >= 0)
    cases:
      inverse:
        match: [rsqrt(SPREAD + eps | SPREAD), (SPREAD + eps | SPREAD) ** -0.5]
        replace: aten.rsqrt(inside) / peak if result.rank == x.rank else aten.reshape(aten.rsqrt(inside) / peak, result.shape)
      root:
        match: [sqrt(SPREAD + eps | SPREAD), (SPREAD + eps | SPREAD) ** 0.5]
        replace: aten.sqrt(inside) * peak if result.rank == x.rank else aten.reshape(aten.sqrt(inside) * peak, result.shape)
    verdict: repair
    reason: its operand is divided by its peak before it is squared
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mul(x, aten.rsqrt(aten.add(aten.sum(aten.mul(x, x), [0], True), 1e-6)))", x: [[900.0, 0.0], [3.0, 0.0]], fires: inverse}
      - {call: "aten.mul(x, aten.rsqrt(aten.add(aten.unsqueeze(aten.var(x, [-1]), -1), 1e-6)))", x: [[900.0, 0.0, 5.0]], fires: inverse}
      - {call: "aten.pow(aten.sum(aten.pow(x, 2), [-1]), 0.5)", x: [[900.0, 300.0], [0.0, 0.0]], fires: root}
      - {call: "aten.rsqrt(aten.sqrt(aten.sum(aten.abs(x), [-1])))", x: "f32[2,4]", fires: false, near: [inverse, root]}

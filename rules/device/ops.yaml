# yaml-language-server: $schema=../../schema/rules.schema.json
# MIL ops that are reported to crash or to compute wrong values on a device. These rules run on MIL, so it does not
# matter whether a converter, a pass or another rule built the op.
format: 2
let:
  is_grouped_dilated: x.rank == 3 and groups.value == 2 and dilations.value > 1
rules:
  - id: integer-linear
    summary: a linear op on integers is reported not to load
    scope: mil
    before: saving
    ops: [mil.linear]
    let:
      product: mil.matmul(x=x, y=weight, transpose_y=True)
    when: result.dtype in INTS
    verdict: repair
    reason: it is replaced by a matmul, since a linear op on integers is reported not to load
    replace: product if bias is None or bias.peak == 0 else product + bias
    evidence:
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/11691"}
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2575"}
    examples:
      - {call: "aten.addmm(b, x, w)", x: "i32[2,4]", w: "const i32[4,3]", b: "const i32[3]"}
      - {call: "aten.mm(x, w)", x: "i32[2,4]", w: "i32[4,3]", fires: false}

  - id: grouped-dilated-conv
    summary: a dilated 1-D convolution with 2 groups is reported to crash
    why: The exact trigger is not known. Both reported models have 2 groups and a dilation of 2.
    scope: mil
    before: common::const_elimination
    ops: [mil.conv]
    let:
      group_in: x.shape[1] // 2
      group_out: weight.shape[0] // 2
      halves: >-
        [stock(x=cut(x, 1, g * group_in, (g + 1) * group_in), weight=cut(weight, 0, g * group_out, (g + 1) * group_out),
        bias=None if bias is None else cut(bias, 0, g * group_out, (g + 1) * group_out), groups=1) for g in range(2)]
    when: is_grouped_dilated and weight.known
    verdict: repair
    reason: each of its 2 groups becomes a separate convolution, since the dilated grouped form is reported to crash
    replace: mil.concat(values=halves, axis=1)
    evidence: &dilated
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2574"}
      - {grade: reported, source: "https://github.com/pytorch/executorch/issues/11688"}
    examples:
      - {call: "aten.conv1d(x, w, b, [1], [1], [2], 2)", x: "f32[2,4,9]", w: "const f32[6,2,3]", b: "const f32[6]"}
      - {call: "mil.conv(x=x, weight=w, dilations=[2], groups=4)", x: "f32[2,4,9]", w: "const f32[4,1,3]", fires: false}

  - id: grouped-dilated-conv-compressed
    summary: a dilated 1-D convolution with 2 groups is reported to crash, and its compressed weight cannot be split
    scope: mil
    before: saving
    ops: [mil.conv]
    when: is_grouped_dilated and not weight.known
    verdict: warn
    help: Leave this weight uncompressed, or write the groups as two convolutions.
    evidence: *dilated
    examples:
      - call: mil.conv(x=x, weight=mil.constexpr_blockwise_shift_scale(data=w, scale=s), dilations=[2], groups=2)
        x: f32[2,4,9]
        w: const i8[2,2,3]
        s: const f32[2,1,1]
      - {call: "mil.conv(x=x, weight=w, dilations=[2], groups=2)", x: "f32[2,4,9]", w: "const f32[2,2,3]", fires: false}

  - id: round-ties
    summary: how a device rounds ties (x.5) is reported to depend on its backend
    scope: mil
    # This must be a pass that runs only once, since the replacement contains round ops too.
    before: common::lower_complex_dialect_ops
    ops: [mil.round]
    let:
      nearest: stock()
    when: not x.known
    verdict: repair
    reason: ties are explicitly rounded to even, as in torch, since devices are reported to differ
    replace: where(abs(x - nearest) == 0.5, stock(x=x * 0.5) * 2, nearest)
    evidence: [{grade: reported, source: "https://github.com/webmachinelearning/webnn/issues/817"}]
    examples:
      - {call: "aten.round(x)", x: "f32[7] = [0.5, 1.5, 2.5, -2.5, -3.5, 0.7, inf]"}
      - {call: "mil.floor(x=x)", x: "f32[4]", fires: false}

  - id: resize-bilinear
    summary: >-
      coremltools' tests mark resize_bilinear as crashing on the GPU, and before iOS 17 no other op can replace it
    scope: mil
    before: saving
    ops: [mil.resize_bilinear]
    verdict: warn
    help: Use the ios17 pack or a later one, or give the input a static size.
    evidence:
      - grade: reported
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/coremltools/converters/mil/mil/ops/tests/iOS14/test_image_resizing.py#L77
        note: An expected failure in a test, which may be stale.
    examples:
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4..9,5]", target: 16}
      - {call: "aten.upsample_bilinear2d.vec(x, [8, 8], False, None)", x: "f32[1,2,4..9,5]", target: 17, fires: false}

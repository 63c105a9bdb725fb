# yaml-language-server: $schema=../../schema/rules.schema.json
# Layer, RMS, group, batch and instance norms.
format: 3
rules:
  - id: rms-norm
    summary: the converter of rms_norm uses its own epsilon, and adds it after rescaling the input
    why: >-
      The converter divides by the largest magnitude, which keeps float16 squares in range, but does not divide epsilon
      to match, and a row of zeros gives NaN. An omitted eps becomes 1e-5, where torch uses float32's epsilon.
    ops: [aten.rms_norm]
    let:
      axes: range(-len(normalized_shape), 0)
      epsilon: 1.1920928955078125e-07 if eps is None else eps
    verdict: repair
    reason: converted with torch's epsilon, in a form that stays in float16's range
    convert: affine(rms_norm(input, axes, epsilon), weight, None)
    assumes: {finite: true}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.rms_norm(x, [4])", x: [[0.001, -0.0005, 0.0002, 0.0], [0.0, 0.0, 0.0, 0.0]]}
      - {call: "aten.rms_norm(x, [2], w, 0.01)", x: [[0.05, 0.1], [900.0, 3.0]], w: "const f32[2]", precision: fp16}
      - {call: "aten.layer_norm(x, [4])", x: "f32[2,4]", fires: false}

  - id: layer-norm-operands
    summary: MIL's layer_norm needs a constant weight and shape, and returns no statistics
    ops: [aten.layer_norm, aten.native_layer_norm]
    let:
      axes: range(-len(normalized_shape), 0)
      normed: affine(mil.layer_norm(x=input, axes=axes, epsilon=float(eps)), weight, bias)
    when: >-
      not static(normalized_shape) or any(t is not None and not t.constant for t in [weight, bias])
      or used(1) or used(2)
    verdict: repair
    reason: its weight, bias and statistics are computed apart, since MIL's layer_norm does not support these
    convert: >-
      layer_norm_with_statistics(input, axes, weight, bias, eps) if len(results) > 1 and (used(1) or used(2)) else normed
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/3de8914a0f7c450eb80a82e50e8b1743f578d256"}]
    examples:
      - {call: "aten.native_layer_norm(x, [2], None, None, 0.001)", x: [[0.5, -0.25], [500.0, -300.0]], precision: fp16}
      - {call: "aten.native_layer_norm(x, [2], None, None, 0.001)[2]", x: [[-167.625, -167.75]], precision: fp16}
      - {call: "aten.native_layer_norm(x, [3], None, None, 0.001)[2]", x: [[-60000.0, 60000.0, 60000.0]], precision: fp16}
      - {call: "aten.native_layer_norm(x, [2], None, None, 1e-8)[2]", x: [[0.5, 0.5], [0.0001, -0.0001]], precision: fp16}
      - {call: "aten.layer_norm(x, [4], w)", x: "f32[2,4]", w: "f32[4]"}
      - {call: "aten.layer_norm(x, [x.shape[1]])", x: "f32[2,4..9]"}
      - {call: "aten.layer_norm(x, [4], w)", x: "f32[2,4]", w: "const f32[4]", fires: false}

  - id: group-norm-shape
    summary: the converter of group_norm needs a static batch and rank 4 or less, and returns no statistics
    ops: [aten.group_norm, aten.native_group_norm]
    when: not static(input.shape[0]) or not static(HxW) or input.rank > 4 or used(1) or used(2)
    verdict: repair
    reason: built from other MIL ops, since the stock converter needs a simple shape and gives no statistics
    convert: group_norm(input, group or num_groups, weight, bias, eps, statistics=len(results) > 1)
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/c97d84b4de0ee8c599a7d884e3ba07c79c38f241"}]
    examples:
      - {call: "aten.group_norm(x, 2, w, w)", x: "f32[2..6,4,3]", w: "const f32[4]"}
      - {call: "aten.native_group_norm(x, None, None, 2, 4, 3, 2, 0.001)", x: "f32[2,4,3]"}
      - {call: "aten.group_norm(x, 1)", x: "f32[1,2,1,1,2] = [900.0, -300.0, 0.5, 40.0]", precision: fp16}
      - {call: "aten.group_norm(x, 2)", x: "f32[2,4,3]", fires: false}

  - id: batch-norm-operands
    summary: MIL's batch_norm needs a constant weight and bias, and is reported to abort at rank 5
    ops: [aten._native_batch_norm_legit_no_training]
    let:
      # Float16's last step is 32, so a bias above 16 can bring a product that overflows back into range.
      # Such a product fits at half its size. Doubling is one more op, which a convolution before it does not absorb.
      has_large_bias: precision == 'fp16' and bias is not None and (not bias.constant or max(-bias.low, bias.high) > 16)
    when: >-
      input.rank == 5 or running_mean.constant and any(t is not None and not t.constant for t in [weight, bias])
    verdict: repair
    reason: converted as a product and a sum, since MIL's batch_norm does not take these operands
    convert: batch_norm(input, running_mean, running_var, weight, bias, eps, in_halves=has_large_bias)
    evidence: [{grade: reported, source: "https://github.com/pytorch/executorch/issues/11701"}]
    examples:
      - call: aten._native_batch_norm_legit_no_training(x, w, w, w, v, 0.1, 0.001)[0]
        x: f32[1,2,2,2,3]
        w: const f32[2]
        v: const f32[2] = [0.5, 2.0]
      - call: aten._native_batch_norm_legit_no_training(x, w, w, w, v, 0.1, 0.001)[0]
        x: f32[1,1,1,1,2] = [390.0, 404.0]
        w: f32[1] = 400.0
        v: const f32[1] = 1.0
        precision: fp16
      - call: aten._native_batch_norm_legit_no_training(x, w, b, w, v, 0.1, 0.0)[0]
        x: f32[1,1,1,1,2] = [200.0, 404.0]
        w: const f32[1] = 400.0
        b: const f32[1] = 20000.0
        v: const f32[1] = 1.0
        precision: fp16
      - call: aten._native_batch_norm_legit_no_training(x, w, b, w, v, 0.1, 0.0)[0]
        x: f32[1,1,1,1,1] = -inf
        w: const f32[1] = 1e-12
        b: const f32[1] = 20000.0
        v: const f32[1] = 1.0
        precision: fp16
      - call: aten._native_batch_norm_legit_no_training(x, w, w, w, v, 0.1, 0.001)[0]
        x: f32[1,2,2,3]
        w: const f32[2]
        v: const f32[2] = [0.5, 2.0]
        fires: false

  - id: batch-norm-statistics
    summary: the converter of batch norm returns no statistics
    ops: [aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit.no_stats]
    when: used(1) or used(2)
    verdict: cpu
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten._native_batch_norm_legit(x, None, None, True, 0.1, 0.001)", x: "f32[2,3,4]"}
      - {call: "aten._native_batch_norm_legit(x, None, None, True, 0.1, 0.001)[0]", x: "f32[2,3,4]", fires: false}

  - id: instance-norm-operands
    summary: the converter of instance_norm ignores stored statistics, and needs constant weights and rank 3 or 4
    ops: [aten.instance_norm]
    when: >-
      not use_input_stats or input.rank not in [3, 4] or any(t is not None and not t.constant for t in [weight, bias])
    verdict: decompose
    evidence:
      - {grade: reproduced, source: "https://github.com/apple/coremltools/issues/2666"}
      - {grade: reported, source: "https://github.com/apple/coremltools/issues/2667", note: Rank 5 is reported to abort on the GPU.}
    examples:
      - {call: "aten.instance_norm(x, None, None, m, m, False, 0.1, 0.001, False)", x: "f32[1,2,4]", m: "const f32[2] = 3.0"}
      - {call: "aten.instance_norm(x, None, None, None, None, True, 0.1, 0.001, False)", x: "f32[1,2,4]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Convolutions.
format: 3
rules:
  - id: convolution-operands
    summary: the converter of convolutions needs a batch dim and a constant bias, and misplaces output padding
    ops: [CONVOLUTIONS]
    let:
      n: weight.rank - 2
      is_transposed: output_padding is not None and (transposed is None or transposed)
      before: per_axis(padding, n)
      extra: per_axis(output_padding, n)
      x: input if input.rank == weight.rank else mil.expand_dims(x=input, axes=[0])
      # A transposed convolution is computed in full, and then cropped or extended.
      full: stock(input=x, bias=None, padding=[0] * n, output_padding=[0] * n)
      unbiased: with_output_padding(full, before, extra) if is_transposed else stock(input=x, bias=None)
      out: unbiased if bias is None else unbiased + reshape(bias, [-1] + [1] * n)
    cases:
      unbatched: {when: input.rank < weight.rank, reason: the input is given a batch dim}
      run-time-bias: {when: bias is not None and not bias.constant, reason: the bias is added as an op of its own}
      output-padding:
        when: >-
          is_transposed and any(e > 0 for e in extra)
          and (n == 3 or len(output_padding) < n or any(e > p for e, p in zip(extra, before)))
        reason: output padding of {extra} is added after the convolution
    verdict: repair
    convert: out if input.rank == weight.rank else mil.squeeze(x=out, axes=[0])
    assumes: {finite: [weight]}
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11705"}]
    examples:
      - {call: "aten.conv1d(x, w)", x: "f32[2,6]", w: "const f32[3,2,2]", fires: unbatched}
      - {call: "aten.conv_transpose1d(x, w, b)", x: "f32[1,2,6]", w: "const f32[2,3,2]", b: "f32[3]", fires: run-time-bias}
      - call: aten.conv_transpose2d(x, w, b, [2, 2], [0, 1], [1, 1])
        x: f32[1,2,4,4]
        w: const f32[2,3,2,2]
        b: const f32[3]
        fires: output-padding
      - {call: "aten.conv1d(x, w, b)", x: "f32[1,2,6]", w: "const f32[3,2,2]", b: "const f32[3]", fires: false, near: [unbatched, run-time-bias]}
      - {call: "aten.conv_transpose1d(x, w, None, [2], [1], [1])", x: "f32[1,2,6]", w: "const f32[2,3,3]", fires: false, near: output-padding}

  - id: convolution-run-time-weight
    summary: MIL takes a weight computed at run time only for plain 1-D and 2-D convolutions
    ops: [aten.convolution, FORWARD_CONVOLUTIONS]
    when: not weight.constant and not transposed and any(d > 1 for d in dilation)
    verdict: cpu
    reason: the weight is computed at run time and the dilation is {dilation}
    help: Make the weight a parameter or a buffer.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.conv2d(x, w, None, [1, 1], [0, 0], [2, 2])", x: "f32[1,2,6,6]", w: "f32[3,2,2,2]"}
      - {call: "aten.conv2d(x, w, None, [1, 1], [0, 0], [2, 2])", x: "f32[1,2,6,6]", w: "const f32[3,2,2,2]", fires: false}

  - id: deformable-convolution
    summary: deform_conv2d has neither a converter nor a portable kernel
    ops: [torchvision.deform_conv2d]
    let:
      patches: >-
        deformed_patches(input, offset, mask if use_mask else None, weight.shape[2:],
        [[stride_h, pad_h, dilation_h], [stride_w, pad_w, dilation_w]], offset_groups)
      flat_bias: bias if bias.rank == 1 else reshape(bias, [-1])
      typed_bias: flat_bias if bias.dtype == input.dtype else aten._to_copy(flat_bias, dtype=input.dtype)
    when: static(weight.shape + input.shape[1:2]) and (not static(input.numel) or input.numel > 0)
    verdict: repair
    reason: its samples are gathered, and then go through a 1x1 convolution
    replace: aten.conv2d(patches, reshape(weight, [weight.shape[0], -1, 1, 1]), typed_bias, [1, 1], [0, 0], [1, 1], groups)
    examples:
      - call: torchvision.deform_conv2d(x, w, o, m, b, 2, 1, 1, 0, 1, 2, 2, 2, True)
        x: f32[2,4,4,5]
        w: const f32[2,2,3,2]
        o: f32[2,24,2,3]
        m: f32[2,12,2,3]
        b: const f32[2]
      - call: torchvision.deform_conv2d(x, w, o, m, b, 1, 1, 0, 0, 1, 1, 1, 1, False)
        x: f32[1,1,2,2]
        w: const f32[2,1,1,1]
        o: f32[1,2,2,2]
        m: f32[1,1]
        b: const f16[2]
      - {call: "aten.conv2d(x, w)", x: "f32[1,2,4,5]", w: "const f32[2,2,3,2]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Fixes for the limits in kernels.yaml. Every split runs after the passes that would fuse its parts again. Each kind of
# split runs before a different pass, so that it sees the parts made by the previous kind. The order is kernels, long
# axes, summed axes, weight streams.
format: 2
let:
  # Splitting helps only on the Neural Engine, and a compressed weight would have to be sliced at run time.
  worth_splitting: node.compute_units in ['all', 'cpu_and_ne'] and all(t.known or not t.constant for t in inputs)
rules:
  - id: split-conv-kernel
    summary: a convolution's kernel is too large for the Neural Engine, but it can be split into parts that fit
    why: >-
      A convolution equals the sum of the convolutions with each part of its kernel, each applied to a correspondingly
      shifted input.
    scope: mil
    before: common::merge_consecutive_transposes
    ops: [mil.conv]
    applies: {precision: fp16}
    let:
      kernel: weight.shape[2:]
      parts: prod(-(-size // most) for size, most in zip(kernel[::-1], [15, 31]))
    when: 1 < parts <= 64 and kernel != [16, 16] and all(step == 1 for step in strides.values) and worth_splitting
    verdict: not_ane
    fixed: its kernel of {kernel} is split into {parts} parts, since an M4 accepted up to 31 high and 15 wide
    reason: an M4 accepted kernels up to 31 high and 15 wide, so this kernel of {kernel} needs {parts} parts
    help: fix=True adds up one convolution for each part. The limits are from 751K's study of the M4.
    replace: kernel_in_parts([31, 15])
    assumes: {steps_fit: true}
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: The source of the limits, measured with macOS 27.0.1. No device has run the fix.
    examples:
      - {call: "aten.conv1d(x, w, b, [1], [15], [1], 2)", x: "f32[1,2,40]", w: "const f32[2,1,31]", b: "const f32[2]"}
      - {call: "mil.conv(x=x, weight=w, pad_type='same', dilations=[1, 2])", x: "f32[1,2,9,9]", w: "const f32[1,2,32,16]"}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,1,32,20]", w: "const f32[1,1,31,15]", fires: false}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,1,20,20]", w: "const f32[1,1,16,16]", fires: false}
      - {call: "aten.conv1d(x, w)", x: "f32[1,1,20]", w: "const f32[1,1,16]", compute_units: cpu_only, fires: false}

  - id: split-pool-kernel
    summary: a max pool is too wide for the Neural Engine, but a chain of narrower pools fits
    why: The maximum of several windows' maxima is the maximum over all those windows, so no value changes.
    scope: mil
    before: common::merge_consecutive_transposes
    ops: [mil.max_pool]
    applies: {precision: fp16}
    let:
      width: kernel_sizes.values[-1]
    when: >-
      8 < width <= 256 and worth_splitting and (not static(x.shape[-1]) or width != x.shape[-1])
      and (static(x.shape[2:]) or pad_type in ['valid', 'custom'] and not ceil_mode.value)
    verdict: not_ane
    fixed: its width of {width} becomes a chain of narrower pools, since an M4 accepted up to 8
    reason: an M4 accepted max pools up to 8 wide, so this width of {width} needs a chain of narrower pools
    help: fix=True builds that chain. The limit is from 751K's study of the M4.
    replace: maximum_in_steps(8)
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/sw_maxpool_k1x9.mil
        note: The source of the limit, measured with macOS 27.0.1. No device has run the fix.
    examples:
      - {call: "aten.max_pool2d(x, [13, 13], [1, 1], [6, 6])", x: "f32[1,2,10,10]"}
      - {call: "mil.max_pool(x=x, kernel_sizes=[16], strides=[16], pad_type='valid', ceil_mode=True)", x: "f32[1,2,50]"}
      - {call: "mil.max_pool(x=x, kernel_sizes=[9, 8], pad_type='valid')", x: "f32[1,1,12,12]", fires: false}
      - {call: "mil.max_pool(x=x, kernel_sizes=[12, 12], pad_type='valid')", x: "f32[1,1,12,12]", fires: false}

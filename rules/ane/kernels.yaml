# yaml-language-server: $schema=../../schema/rules.schema.json
# Limits on the kernel sizes of convolutions and pooling ops on the Neural Engine.
format: 3
rules:
  - id: ane-conv-kernel
    summary: the Neural Engine limits a convolution's kernel to 15 wide and 31 high
    why: >-
      Core ML decomposes a larger kernel where it can. At a stride of 1 it did so only for 16x16, which took over 200 s
      and 11.7 GB to compile. The single axis of a 1-D kernel counts as its width.
    scope: mil
    ops: [mil.conv]
    let:
      kernel: weight.shape[2:]
    when: all(step == 1 for step in strides.values) and kernel != [16, 16]
    cases:
      wide:
        when: kernel[-1] > 15
        reason: its kernel is {kernel[-1]} wide, and 15 was the limit on an M4
      high:
        when: len(kernel) > 1 and kernel[-2] > 31
        reason: its kernel is {kernel[-2]} high, and 31 was the limit on an M4
    verdict: not_ane
    help: Split the kernel and add up the partial convolutions. With fix=True, the rule split-conv-kernel does this.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/sw_conv_k1x16.mil
    examples:
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,1,2,20]", w: "const f16[1,1,1,16]", fires: wide}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,1,40]", w: "const f16[1,1,31]", fires: wide}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,1,40,2]", w: "const f16[1,1,32,1]", fires: high}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,1,40,20]", w: "const f16[1,1,31,15]", fires: false, near: [wide, high]}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,1,20,20]", w: "const f16[1,1,16,16]", fires: false, near: wide}

  - id: ane-strided-conv-kernel
    summary: kernels that exceed the Neural Engine's limits have been measured only at a stride of 1
    scope: mil
    ops: [mil.conv]
    let:
      kernel: weight.shape[2:]
    when: >-
      any(step > 1 for step in strides.values) and kernel != [16, 16]
      and (kernel[-1] > 15 or len(kernel) > 1 and kernel[-2] > 31)
    verdict: warn
    reason: an M4 rejected a kernel as large as {kernel} at a stride of 1; with a stride, Core ML may decompose it
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/sw_conv_k1x16.mil
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.conv(x=x, weight=w, strides=[4])", x: "f16[1,1,40]", w: "const f16[1,1,16]"}
      - {call: "mil.conv(x=x, weight=w, strides=[4])", x: "f16[1,1,40]", w: "const f16[1,1,15]", fires: false}

  - id: ane-patch-conv
    summary: an M1 Max did not support a 14x14 convolution at a stride of 14, which embeds DINOv2's patches
    why: >-
      The plan gives no cause. An M4 accepts this kernel at a stride of 1, and the M1 is said to allow narrower kernels
      than the M4, so later chips are assumed to support it.
    scope: mil
    ops: [mil.conv]
    applies: {chip: "<M4"}
    when: weight.shape[2:][-2:] == [14, 14] and strides.values[-2:] == [14, 14]
    verdict: not_ane
    reason: an M1 Max did not support a 14x14 kernel at a stride of 14
    help: Cut the picture into its patches with reshapes and transposes, and apply a linear layer to them.
    evidence:
      - grade: measured
        source: https://github.com/jvcleave/DepthStudies/blob/5e202c4b88c0d751b6894186b512cfa1c5d0e704/studies/apple-silicon-depth-optimization/compute-plans/depth-anything-v2-small-448x336.json
        note: An M1 Max with macOS 27.
    examples:
      - {call: "mil.conv(x=x, weight=w, strides=[14, 14])", x: "f16[1,3,28,28]", w: "const f16[2,3,14,14]"}
      - {call: "mil.conv(x=x, weight=w, strides=[16, 16])", x: "f16[1,3,32,32]", w: "const f16[2,3,16,16]", fires: false}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,3,28,28]", w: "const f16[2,3,14,14]", fires: false}
      - {call: "mil.conv(x=x, weight=w, strides=[14, 14])", x: "f16[1,3,28,28]", w: "const f16[2,3,14,14]", chip: M4, fires: false}

  - id: ane-pool-kernel
    summary: the Neural Engine limits a max pool's kernel to 8 wide, unless it spans the input
    why: >-
      Core ML's rejection message allows a width of 1 to 8, or of 32 on an input that is 32 wide. A height of 9 is
      accepted, and so is a 14x14 average pool.
    scope: mil
    ops: [mil.max_pool]
    let:
      width: kernel_sizes.values[-1]
    when: width > 8 and width != x.shape[-1]
    verdict: not_ane
    reason: its kernel is {width} wide, and 8 was the limit on an M4
    help: >-
      Pool several times with smaller kernels; for example, two pools of width 5 equal one of width 9. With fix=True,
      the rule split-pool-kernel does this.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/sw_maxpool_k1x9.mil
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.max_pool(x=x, kernel_sizes=[1, 9], pad_type='valid')", x: "f16[1,1,12,12]"}
      - {call: "mil.max_pool(x=x, kernel_sizes=[9, 8], pad_type='valid')", x: "f16[1,1,12,12]", fires: false}
      - {call: "mil.max_pool(x=x, kernel_sizes=[12, 12], pad_type='valid')", x: "f16[1,1,12,12]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Rules that split an op into smaller ones for the Neural Engine. kernels.yaml and extents.yaml have the limits.
#
# Every split runs after the passes that would fuse its parts again. Each kind of split runs before a different pass, so
# that it sees the parts made by the previous kind. The order is kernels, long axes, summed axes, weight streams.
format: 3
let:
  # Splitting helps only on the Neural Engine, and a compressed weight would have to be sliced at run time.
  worth_splitting: node.compute_units in ['all', 'cpu_and_ne'] and all(t.known or not t.constant for t in inputs)
  # For a linear, a convolution or a matmul: the second operand, and the axis of each operand that is summed over.
  factor: args[1]
  summed_axis: >-
    1 if node.op == 'mil.conv' else -2 if node.op == 'mil.matmul' and args[2].value and args[0].rank > 1 else -1
  summed_axis_of_factor: >-
    1 if node.op != 'mil.matmul' else -1 if args[3].value or args[1].rank == 1 else -2
  # True if another kind of op also reads the weight, as with a tied embedding. Splitting it would store both the full
  # weight and its parts.
  factor_is_tied: factor.constant and any(user.op != node.op for user in factor.users)
  # MIL gives the product of integers and floats an integer result, so each partial sum would be truncated.
  may_sum_in_parts: worth_splitting and not factor_is_tied and result.dtype in FLOATS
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

  - id: split-long-axis
    summary: an op has an axis that is too long for the Neural Engine, but it can be split into parts that fit
    why: >-
      The partial results are concatenated. If the full axis is longer than 65,536, the slicing and the concatenation
      stay on the CPU, so splitting pays off only for multiply-accumulate ops.
    scope: mil
    before: common::expand_high_rank_reshape_and_transpose
    ops: [mil.linear, mil.matmul, mil.conv, mil.silu]
    applies: {precision: fp16}
    let:
      shape: result.shape
      is_long: "[static(n) and 65536 < n <= 64 * 65536 for n in shape]"
      outputs_axis: 1 if node.op == 'mil.conv' else len(shape) - 1
      padded: >-
        [x.shape[2 + d] + (sum(pad.values[2 * d:2 * d + 2]) if pad_type == 'custom' else 0) for d in range(x.rank - 2)]
      # The dilated kernel must be small compared with each part.
      kernel_fits: static(padded) and all(size * step < 4096 for size, step in zip(weight.shape[2:], dilations.values))
    when: worth_splitting
    cases:
      outputs:
        ops: [mil.linear, mil.conv]
        applies: {chip: "<A19"}
        when: is_long[outputs_axis] and (groups is None or groups.value == 1) and not factor_is_tied
        reason: an M4 accepted axes up to 65,536 long, so its {shape[outputs_axis]} outputs should be computed in parts
        replace: concat_of_parts(outputs_axis, 65536, weight=0, bias=0)
      columns:
        ops: [mil.matmul]
        when: y.rank > 1 and is_long[-1] and not factor_is_tied
        reason: an M4 accepted axes up to 65,536 long, so its {shape[-1]} columns should be computed in parts
        replace: concat_of_parts(-1, 65536, y=-2 if transpose_y.value else -1)
      rows:
        ops: [mil.linear, mil.matmul]
        when: x.rank > 1 and factor.rank > 1 and is_long[-2]
        reason: an M4 accepted axes up to 65,536 long, so its {shape[-2]} rows should be computed in parts
        replace: concat_of_parts(-2, 65536, x=-3 - summed_axis)
      spatial:
        ops: [mil.conv]
        applies: {chip: ">=M4"}
        when: kernel_fits and 65536 < max(padded) <= 64 * 65536
        reason: an M4 accepted axes up to 65,536 long, so this axis of {max(padded)} should be convolved in parts
        replace: input_in_parts(2 + argmax(padded), 65536)
      spatial-before-m4:
        ops: [mil.conv]
        applies: {chip: "<M4"}
        when: kernel_fits and 16384 < max(padded) <= 64 * 16384
        reason: >-
          an M2 accepted spatial axes up to 16,384 long, so this axis of {max(padded)} should be convolved in parts
        replace: input_in_parts(2 + argmax(padded), 16384)
      activation:
        ops: [mil.silu]
        applies: {chip: "<M4"}
        # One of the last passes creates more silu ops, so this case runs after all passes.
        before: saving
        when: len(shape) > 0 and static(shape[-1]) and 16384 < shape[-1] <= 65536
        reason: an M3 Max accepted silu up to 16,384 wide, so this width of {shape[-1]} should be computed in parts
        replace: concat_of_parts(-1, 16384, x=-1)
    verdict: not_ane
    fixed: it is computed in parts, since one of its axes is too long for the Neural Engine
    help: >-
      fix=True computes it in those parts. The limits are from 751K's study of the M4, and from larql and mobius for
      earlier chips.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: These three sources give the limits. No device has run the fix.
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ADJUDICATION-ANE2.md
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/eaf3610c076e9b225e13fba79a0ec4c3779ae9e6/models/tts/magpie/coreml/nanocodec_experiments/results/PHASE_A.md
    examples:
      - {call: "aten.linear(x, w, b)", x: "f32[1,2]", w: "const f32[65537,2]", b: "const f32[65537]", fires: outputs}
      - {call: "aten.mm(x, y)", x: "f32[1,2]", y: "f32[2,65537]", fires: columns}
      - {call: "aten.mm(aten.t(x), y)", x: "f32[2,65537]", y: "f32[2,1]", fires: rows}
      - {call: "aten.conv1d(x, w, None, [2], [1])", x: "f32[1,1,65536]", w: "const f32[1,1,3]", fires: spatial}
      - {call: "aten.conv1d(x, w, None, [1], [2], [2])", x: "f32[1,1,16384]", w: "const f32[1,1,3]", fires: spatial-before-m4}
      - {call: "aten.mul(x, aten.sigmoid(x))", x: "f32[1,17408]", fires: activation}
      - {call: "mil.linear(x=x, weight=w)", x: "f32[1,2]", w: "const f32[65536,2]", fires: false, near: outputs}
      - {call: "mil.matmul(x=x, y=y)", x: "f32[1,2]", y: "f32[2,65536]", fires: false, near: columns}
      - {call: "mil.matmul(x=x, y=y)", x: "f32[65536,2]", y: "f32[2,1]", fires: false, near: rows}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,1,65536]", w: "const f32[1,1,3]", chip: M4, fires: false, near: spatial}
      - {call: "mil.conv(x=x, weight=w)", x: "f32[1,1,16384]", w: "const f32[1,1,3]", fires: false, near: spatial-before-m4}
      - {call: "mil.silu(x=x)", x: "f32[1,16384]", fires: false, near: activation}

  - id: split-summed-axis
    summary: a product sums over an axis that is too long for the Neural Engine, but it can be split into parts that fit
    why: The partial results are rounded to float16 before they are added, which costs about one more rounding error.
    scope: mil
    before: common::fuse_stack_split
    ops: [mil.linear, mil.matmul, mil.conv]
    applies: {precision: fp16}
    let:
      size: factor.shape[summed_axis_of_factor]
    when: static(size) and size <= 64 * 16384 and may_sum_in_parts
    cases:
      matmul:
        ops: [mil.matmul]
        when: size > 32768
        reason: an M4 summed up to 32,768 entries in a matmul, so these {size} should be summed in parts
        replace: sum_of_parts(spans(size, 32768), x=summed_axis, y=summed_axis_of_factor)
      layer:
        ops: [mil.linear, mil.conv]
        when: size > 65536 and (groups is None or groups.value == 1)
        reason: an M4 accepted axes up to 65,536 long, so these {size} inputs should be summed in parts
        replace: sum_of_parts(spans(size, 32768), x=summed_axis, weight=1)
      linear-before-m4:
        ops: [mil.linear]
        applies: {chip: "<M4"}
        when: size > 16384
        reason: an M3 Max accepted inputs up to 16,384 wide, so these {size} should be summed in parts
        replace: sum_of_parts(spans(size, 16384), x=-1, weight=1)
    verdict: not_ane
    fixed: its sum over {size} entries is done in parts, since that axis is too long for the Neural Engine
    help: fix=True adds up those parts. The limits are from 751K's study of the M4, and from larql for the M3 Max.
    assumes: {steps_fit: true}
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/sw_matmul_k40000.mil
        note: These two sources give the limits. No device has run the fix.
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ADJUDICATION-ANE2.md
    examples:
      - {call: "aten.mm(x, aten.t(y))", x: "f32[2,32769]", y: "f32[3,32769]", fires: matmul}
      - {call: "aten.conv1d(x, w, b)", x: "f32[1,65537,2]", w: "const f32[2,65537,1]", b: "const f32[2]", fires: layer}
      - {call: "aten.linear(x, w, b)", x: "f32[2,16512]", w: "const f32[2,16512]", b: "const f32[2]", fires: linear-before-m4}
      - {call: "mil.matmul(x=x, y=y)", x: "f32[2,32768]", y: "f32[32768,2]", fires: false, near: matmul}
      - {call: "mil.linear(x=x, weight=w)", x: "f32[1,65536]", w: "const f32[2,65536]", chip: M4, fires: false, near: layer}
      - {call: "mil.linear(x=x, weight=w)", x: "f32[1,16384]", w: "const f32[2,16384]", fires: false, near: linear-before-m4}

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
      parts: stall_free_spans(size, entry_bytes, 1048576, 16384)
    when: >-
      factor.numel > 16384 and factor.known and (groups.value == 1 if node.op == 'mil.conv' else factor.rank == 2)
      and size * entry_bytes > 1048576 - 16384 and may_sum_in_parts and len(parts) > 1
    reason: >-
      each core of a Neural Engine reads {size * entry_bytes // 1024} KiB of its weight, which took an M4 up to twice
      as long as reading it in {len(parts)} parts
    cases:
      layer:
        ops: [mil.linear, mil.conv]
        replace: sum_of_parts(parts, x=summed_axis, weight=1)
      matmul:
        ops: [mil.matmul]
        replace: sum_of_parts(parts, x=summed_axis, y=summed_axis_of_factor)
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

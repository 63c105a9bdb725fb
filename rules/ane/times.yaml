# yaml-language-server: $schema=../../schema/rules.schema.json
# A model of the time estimates that Core ML uses to pick each op's backend. They are not measured timings. The rates
# are fitted to the one-op models that 751K compiled on an M4 with macOS 27.0.1, and are used for every chip:
# https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/tree/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso
format: 3
charges:
  launch: {ane: 125}
  switch: 125
  finish: {ane: 125}

let:
  # Dividing this by a rate in GB/s gives microseconds, as does dividing `flops / 1e6` by a rate in TFLOP/s.
  kilobytes_moved: sum(t.numel * max(bits(t.dtype), 8) for t in inputs + results[:1]) / 8000

# The last entry that matches an op is used.
times:
  - ops: ["*"]
    ane: kilobytes_moved / 73.0
    bnns: kilobytes_moved / 60.85
    classic_cpu: kilobytes_moved / 60.85
  - ops: [mil.relu]
    ane: kilobytes_moved / 100
    bnns: kilobytes_moved / 100
    classic_cpu: kilobytes_moved / 100
  - ops: [mil.gelu]
    ane: kilobytes_moved / 73.0
    bnns: kilobytes_moved / 38.7
    classic_cpu: kilobytes_moved / 33.6
  - ops: [mil.add, mil.sub]
    ane: (x.numel + y.numel) / 17990
    bnns: (x.numel + y.numel) / 10560
    classic_cpu: (x.numel + y.numel) / 9180
  - ops: [mil.mul]
    ane: kilobytes_moved / 64.5
    bnns: kilobytes_moved / 17.25
    classic_cpu: kilobytes_moved / 15.0
  - ops: [mil.concat]
    ane: kilobytes_moved / 200
    bnns: kilobytes_moved / 23.0
    classic_cpu: kilobytes_moved / 20.0
  - ops: [mil.transpose]
    ane: kilobytes_moved / 68.9
    bnns: kilobytes_moved / 87.5
    classic_cpu: kilobytes_moved / 76.1
  - ops: [mil.upsample_bilinear]
    ane: kilobytes_moved / 198
    bnns: kilobytes_moved / 1.312
    classic_cpu: kilobytes_moved / 1.14
  # Core ML counts the whole table. That would rank a look-up of a few rows above real work, so less is counted here.
  - ops: [mil.gather]
    ane: (min(x.numel, 2 * result.numel) + result.numel) / 36500
    bnns: (min(x.numel, 2 * result.numel) + result.numel) / 17250
    classic_cpu: (min(x.numel, 2 * result.numel) + result.numel) / 15000

  - ops: [mil.matmul]
    ane: max(kilobytes_moved / 73.0, flops / 1e6 / 16.15)
    bnns: max(kilobytes_moved / 60.85, flops / 1e6 / 0.7545)
    classic_cpu: max(kilobytes_moved / 60.85, flops / 1e6 / 0.656)
  - ops: [mil.linear]
    ane: max(kilobytes_moved / 145, flops / 1e6 / 16.15)
    bnns: max(kilobytes_moved / 4.6, flops / 1e6 / 0.7545)
    classic_cpu: max(kilobytes_moved / 4.0, flops / 1e6 / 0.656)
  # The CPU's rate above is fitted at 128 rows. This one is inferred from two networks on an M5: one of 4 MB stayed on
  # the CPU, and one of 19 MB did not.
  # https://github.com/FluidInference/FluidAudio/blob/0bbe422b1cb28ee909abcf85ab9543298ef97fba/Documentation/ANE_Profiler.md
  - ops: [mil.linear]
    when: x.numel == x.shape[-1]
    ane: kilobytes_moved / 145
    bnns: kilobytes_moved / 43
    classic_cpu: kilobytes_moved / 37.4

  - ops: [mil.conv]
    ane: flops / 1e6 / 16.15
    bnns: flops / 1e6 / 0.7545
    classic_cpu: flops / 1e6 / 0.656
  # The lower rates fitted up to 9.4 MFLOP, and the higher rates from 18.9 MFLOP. The FLOP count is divided by the
  # dilation.
  - ops: [mil.conv]
    when: flops < 14e6 or prod(dilations.values) > 1
    ane: flops / prod(dilations.values) / 1e6 / 7.16
    bnns: flops / prod(dilations.values) / 1e6 / 0.388
    classic_cpu: flops / prod(dilations.values) / 1e6 / 0.337
  # Depthwise or nearly depthwise convolutions.
  - ops: [mil.conv]
    when: groups.value > 1 and weight.shape[1] <= 2
    ane: flops / 1e6 / 0.471
    bnns: flops / 1e6 / 0.0271
    classic_cpu: flops / 1e6 / 0.0235
  # Core ML counts the kernel once for each element of the result, and not of the input.
  - ops: [mil.conv_transpose]
    ane: flops * prod(strides.values) / 1e6 / 37.8
    bnns: flops * prod(strides.values) / 1e6 / 0.2117
    classic_cpu: flops * prod(strides.values) / 1e6 / 0.184
  - ops: [mil.conv_transpose]
    when: x.rank == 4
    ane: flops * prod(strides.values) / 1e6 / 15.2
    bnns: flops * prod(strides.values) / 1e6 / 0.0631
    classic_cpu: flops * prod(strides.values) / 1e6 / 0.0549

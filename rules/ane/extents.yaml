# yaml-language-server: $schema=../../schema/rules.schema.json
# Ranks and sizes on the Neural Engine.
format: 3
rules:
  - id: ane-rank
    summary: the Neural Engine supports tensors of rank 5 or less
    scope: mil
    ops: ["*"]
    when: any(t.rank > 5 and not t.constant for t in inputs + results)
    verdict: not_ane
    evidence:
      - grade: documented
        source: https://github.com/apple/coreai-models/blob/86b363dca67cf276c1a5c96eea5e4b57e3a0643c/skills/skills/model-authoring/references/neural_engine_rules.md
    examples:
      - {call: "mil.relu(x=x)", x: "f16[1,1,1,1,2,2]"}
      - {call: "mil.relu(x=x)", x: "f16[1,1,1,2,2]", fires: false}

  - id: ane-extent
    summary: the Neural Engine limits the length of an axis
    why: >-
      An M4 allows 65,536 on every axis. Earlier chips allow that for batch and channels, and 16,384 for depth, height
      and width, in the Neural Engine's own layout. How a tensor's axes map to that layout is known for only a few ops.
      On an M3 Max, mul is accepted at a length of 17,408, but silu is not. A language model's head with more outputs is
      the exception: by the counts of their compute plans, an iPhone 17 Pro and an M5 Pro run it on the Neural Engine.
    scope: mil
    ops: ["*"]
    let:
      long_axes: "[n for t in inputs + results if not t.constant for n in t.shape if static(n) and n > 65536]"
      is_head: >-
        (node.op == 'mil.linear' or node.op == 'mil.conv' and argument(node, 'groups').value == 1)
        and long_axes == args[1].shape[:1]
    cases:
      any-axis:
        when: len(long_axes) > 0 and not is_head
        reason: an axis is longer than 65,536, the limit on an M4
      outputs:
        ops: [mil.linear, mil.conv]
        applies: {chip: "<A19"}
        when: is_head
        reason: it has {long_axes[0]} outputs; an iPhone 14 Pro ran such a layer on the CPU, and an M4's limit is 65,536
      last-axis:
        applies: {chip: "<M4"}
        when: >-
          node.op in ['mil.linear', 'mil.silu'] and args[0].rank > 0 and static(args[0].shape[-1])
          and args[0].shape[-1] > 16384
        reason: its input is {args[0].shape[-1]} wide, and 16,384 was the limit on an M3 Max
      spatial:
        applies: {chip: "<M4"}
        when: >-
          node.op == 'mil.conv' and any(static(args[0].shape[2 + d])
          and args[0].shape[2 + d] + sum(argument(node, 'pad').values[2 * d:2 * d + 2]) > 16384 for d in range(args[0].rank - 2))
        reason: a padded spatial axis is longer than 16,384, the limit on an M2
    verdict: not_ane
    help: >-
      Split the long axis, or fold part of it into another. fix=True splits a matmul, linear, conv or silu whose weight
      is neither compressed nor tied.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ADJUDICATION-ANE2.md
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ane4-ffn-s1-battery.json
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/eaf3610c076e9b225e13fba79a0ec4c3779ae9e6/models/tts/magpie/coreml/nanocodec_experiments/results/PHASE_A.md
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/6bf783312cb25ad802b7d92a6ef0934f1a716c5e/models/stt/parakeet-tdt-v3-0.6b/coreml/context/mel_encoder_ane_behavior.md
      - grade: reported
        source: https://github.com/pytorch/executorch/issues/8445
        note: Llama's last linear on an iPhone 14 Pro.
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/c8d5ab14beed81b184409abde1fdfe9b254feb84/models/llm/qwen3-0.6b/coreml/README.md
        note: With 151,936 outputs, an M5 Pro kept only 1 of 1,919 ops on the CPU. The source does not name it.
      - grade: measured
        source: https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/EXPERIMENTS.md
        note: On an iPhone 17 Pro, the ops after the head were on the CPU, and the head was not.
    examples:
      - {call: "mil.relu(x=x)", x: "f16[1,240000]", fires: any-axis}
      - {call: "mil.linear(x=x, weight=w)", x: "f16[65537,2]", w: "const f16[2,2]", chip: M5, fires: any-axis}
      - {call: "mil.linear(x=x, weight=w)", x: "f16[1,2]", w: "const f16[65537,2]", chip: M4, fires: outputs}
      - {call: "mil.linear(x=x, weight=w)", x: "f16[1,2]", w: "const f16[65537,2]", chip: M5, fires: false, near: [any-axis, outputs]}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,2,1,1]", w: "const f16[65537,2,1,1]", chip: A19, fires: false, near: outputs}
      - {call: "aten.linear(x, w)", x: "f32[1,16512]", w: "const f32[2,16512]", fires: last-axis}
      - {call: "aten.conv1d(x, w, None, [1], [1])", x: "f32[1,1,16384]", w: "const f32[1,1,3]", fires: spatial}
      - {call: "mil.mul(x=x, y=x)", x: "f16[1,17408]", fires: false, near: [any-axis, last-axis]}
      - {call: "mil.conv(x=x, weight=w)", x: "f16[1,1,16384]", w: "const f16[1,1,3]", fires: false, near: spatial}
      - {call: "mil.silu(x=x)", x: "f16[1,65536]", chip: M4, fires: false, near: [any-axis, last-axis]}

  - id: ane-matmul-inner-size
    summary: the Neural Engine limits the length of the axis that a matmul sums over
    why: One row of an operand, at 2 bytes per element, must fit in a kernel memory of 65,536 bytes.
    scope: mil
    ops: [mil.matmul]
    let:
      inner: x.shape[-2 if transpose_x.value and x.rank > 1 else -1]
    when: static(inner) and inner > 32768
    verdict: not_ane
    reason: it sums over {inner} entries, and 32,768 was the limit on an M4
    help: Split the summed axis and add up the partial products. With fix=True, the rule split-summed-axis does this.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/sw_matmul_k40000.mil
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.matmul(x=x, y=y)", x: "f16[2,32769]", y: "f16[32769,2]"}
      - {call: "mil.matmul(x=x, y=x, transpose_x=True)", x: "f16[32769,2]"}
      - {call: "mil.matmul(x=x, y=y)", x: "f16[2,32768]", y: "f16[32768,2]", fires: false}

  - id: ane-rank-5-matmul
    summary: matmul on operands of rank 5 failed to compile through the private API, on an M1
    scope: mil
    ops: [mil.matmul]
    when: x.rank == 5 or y.rank == 5
    verdict: warn
    help: Merge batch dims.
    evidence:
      - grade: measured
        source: https://github.com/sbryngelson/ane-guide/blob/9eb1afe95cdc766d7bec4d1d02d4918ef6268ece/part-1-machine/04-capability-surface.md
    examples:
      - {call: "mil.matmul(x=x, y=x)", x: "f16[2,2,2,3,3]"}
      - {call: "mil.matmul(x=x, y=x)", x: "f16[2,2,3,3]", fires: false}

# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that coremltools lacks, or registers but cannot convert.
format: 3
rules:
  - id: no-converter
    summary: coremltools has no converter for this op
    ops: ["*"]
    when: not node.has_converter and not converted_by_rule()
    verdict: cpu
    reason: coremltools has no converter for {node.op}
    help: Write it with other ops, or give it a rule with a `convert:`.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten._pdist_forward(x, 2.0)", x: "f32[3,4]"}
      - {call: "aten.cos(x)", x: "f32[3,4]", fires: false}

  - id: control-flow-branch
    summary: ops inside torch.cond, map and loops are not delegated
    ops: ["*"]
    when: node.in_branch
    verdict: cpu
    help: Compute both branches and choose with torch.where, or export each branch as a method.
    examples:
      - {call: "cond(p, 'aten.cos', 'aten.sin', x)", p: "bool[1]", x: "f32[4]"}
      - {call: "aten.where(p, aten.cos(x), aten.sin(x))", p: "bool[1]", x: "f32[4]", fires: false}

  - id: while-loop
    summary: ExecuTorch cannot run a loop whose number of steps depends on data
    ops: [higher_order.while_loop]
    verdict: cpu
    help: >-
      Unroll the loop to its largest number of steps and keep the finished values with torch.where, or export one step
      as a method and loop in the app.
    examples:
      - {call: "repeat_op(n, 'aten.cos', x)", n: 3, x: "f32[4]"}
      - {call: "aten.cos(aten.cos(x))", x: "f32[4]", fires: false}

  - id: never-kept-whole
    summary: the converter for this op fails or is wrong for ordinary calls, and its decomposition converts
    why: >-
      The converters of triu and tril reject edge programs. affine_grid_generator only works as part of a TorchScript
      pattern. nll_loss counts ignored targets, cosine_similarity applies eps to the product of the norms, and
      broadcast_tensors and meshgrid return strides of zero, which a delegate cannot return. The atleast ops return
      their inputs, which hides a repeated output.
    ops: [aten.triu, aten.tril, aten.affine_grid_generator, aten.nll_loss, aten.nll_loss_nd, aten.cosine_similarity,
          aten.broadcast_tensors, aten.meshgrid, aten.linalg_matrix_norm, aten.norm, aten.where.default,
          aten.where.ScalarSelf, aten.adaptive_max_pool1d, aten.max_pool1d_with_indices, aten.hann_window, aten.cross,
          aten._scaled_dot_product_flash_attention_for_cpu, aten.atleast_1d, aten.atleast_2d, aten.atleast_3d]
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.triu(x, 1)", x: "f32[4,4]"}
      - {call: "aten.cosine_similarity(x, y)", x: "f32[2,4]", y: "f32[2,4]"}
      - {call: "aten.flip(x, [0])", x: "f32[4,4]", fires: false}

  - id: repeat-interleave-whole
    summary: repeat_interleave is faster when decomposed than when coremltools converts it directly
    ops: [aten.repeat_interleave.self_int, aten.repeat_interleave.self_Tensor]
    verdict: decompose
    evidence: [{grade: reported, source: "a comment in ExecuTorch's coreml_partitioner.py"}]
    examples:
      - {call: "aten.repeat_interleave(x, 2, 1)", x: "f32[2,3]"}
      - {call: "aten.repeat(x, [1, 2])", x: "f32[2,3]", fires: false}

  - id: converter-for-another-form
    summary: the converter registered under this op's name expects different arguments
    ops: [aten.repeat_interleave.Tensor, aten.multinomial, aten.searchsorted, aten.scatter.reduce, aten.scatter.value_reduce]
    when: >-
      node.op != 'aten.searchsorted' or sorter is not None or sorted_sequence.rank != self.rank
    verdict: cpu
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.repeat_interleave.Tensor(n, output_size=3)", n: [1, 2]}
      - {call: "aten.searchsorted(s, x)", s: [0.0, 1.0], x: "f32[3]", fires: false}

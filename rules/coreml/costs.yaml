# yaml-language-server: $schema=../../schema/rules.schema.json
# Estimated FLOPs, used for the shares of work in plans and reports. Any other op costs one FLOP per element of its
# result.
format: 3
groups:
  # These ops copy values, choose between them, or change how they are stored.
  COPYING: [MOVES, aten.reshape, aten.flatten, aten.unflatten, aten.view_as, aten.expand_as, aten.contiguous, aten.narrow,
    aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, aten.tile, aten.repeat_interleave, aten.roll, aten.flip,
    aten.constant_pad_nd, aten.to, aten.type_as, dim_order_ops._to_dim_order_copy, dim_order_ops._clone_dim_order,
    aten.where, aten.masked_fill, aten.slice_scatter, aten.select_scatter, aten.index_copy, aten.index_put, aten.scatter,
    aten.masked_scatter]
  MIL_COPYING: [mil.identity, mil.cast, mil.reshape, mil.reshape_like, mil.transpose, mil.squeeze, mil.expand_dims,
    mil.flatten2d, mil.tile, mil.reverse, mil.pad, mil.concat, mil.stack, mil.split, mil.slice_by_index, mil.slice_by_size,
    mil.select, mil.slice_update, mil.scatter, mil.scatter_nd, mil.scatter_along_axis, mil.read_state,
    mil.coreml_update_state]
let:
  # A write by mask is `old * keep + new * mask`, so a product counts as part of the sum that reads it.
  node_and_its_sums: >-
    [node] + [user for user in result.users if [node.op, user.op] in [['aten.mul', 'aten.add'], ['mil.mul', 'mil.add']]]
  updates_buffer: >-
    any(step.result.is_new_state
    or any(n.op in COPYING and n.result.is_new_state for user in step.result.users for n in downstream(user, COPYING))
    for step in node_and_its_sums)
  updates_mil_state: >-
    node.states > 0 and any(n.op == 'mil.coreml_update_state'
    for step in node_and_its_sums for user in step.result.users for n in downstream(user, MIL_COPYING))
  # A cache that is no state comes in as an input, and leaves as an output.
  updates_passed_cache: >-
    any(step.op == 'mil.add' and all(not t.constant and t.producer is not None and t.producer.op == 'mil.mul' for t in step.inputs)
    and any(origin(old, MIL_COPYING).producer is None for t in step.inputs for old in t.producer.inputs)
    and (step.result.is_output
    or any(n.op in MIL_COPYING and n.result.is_output for user in step.result.users for n in downstream(user, MIL_COPYING)))
    for step in node_and_its_sums)
costs:
  # Moving data, updating state and dequantizing are not work. A cache or a weight can have more elements than a step
  # of a decoder has products.
  - {ops: [COPYING, MIL_COPYING], flops: "0"}
  - ops: [DECOMPRESSIONS, quantized_decomposed.dequantize_per_channel_group, quantized_decomposed.dequantize_per_token,
          quantized_decomposed.quantize_per_tensor, quantized_decomposed.quantize_per_channel,
          quantized_decomposed.quantize_per_token, torchao.quantize_affine, mil.quantize, mil.dequantize]
    flops: "0"
  # On constants alone, these ops dequantize a weight by hand.
  - ops: [aten.add, aten.sub, aten.mul, aten.div, aten.lerp, aten.bitwise_and, aten.bitwise_right_shift]
    flops: 0 if all(t.constant for t in inputs) or updates_buffer else result.numel
  - ops: [mil.add, mil.sub, mil.mul, mil.real_div]
    flops: 0 if all(t.constant for t in inputs) or updates_mil_state or updates_passed_cache else result.numel
  # These add to a few entries of what may be a large tensor.
  - {ops: [aten.index_add, aten.scatter_add, aten.scatter_reduce], flops: "args[3].numel"}

  - {ops: [aten.linear, aten.matmul, aten.mm, aten.bmm], flops: "2 * result.numel * args[0].shape[-1]"}
  - {ops: [aten.addmm, aten.baddbmm], flops: "2 * result.numel * args[1].shape[-1]"}
  - ops: [aten.convolution, FORWARD_CONVOLUTIONS]
    flops: 2 * (input if transposed else result).numel * prod(weight.shape[1:])
  - ops: [TRANSPOSED_CONVOLUTIONS]
    flops: 2 * input.numel * prod(weight.shape[1:])
  - {ops: [aten.scaled_dot_product_attention], flops: "2 * (query.numel + result.numel) * key.shape[-2]"}
  - {ops: [aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin], flops: self.numel}
  - ops: [aten.softmax, aten._softmax, aten.layer_norm, aten.native_layer_norm, aten.rms_norm, aten.group_norm]
    flops: 5 * result.numel
  - {ops: [mil.linear], flops: "2 * result.numel * weight.shape[-1]"}
  - {ops: [mil.matmul], flops: "2 * result.numel * x.shape[-2 if transpose_x.values[0] else -1]"}
  - {ops: [mil.conv], flops: "2 * result.numel * prod(weight.shape[1:])"}
  - {ops: [mil.conv_transpose], flops: "2 * x.numel * prod(weight.shape[1:])"}
  - {ops: [mil.scaled_dot_product_attention], flops: "2 * (query.numel + result.numel) * key.shape[-2]"}
  - {ops: [mil.reduce_sum, mil.reduce_mean, mil.reduce_max, mil.reduce_min], flops: x.numel}
  - {ops: [mil.softmax, mil.layer_norm], flops: 5 * result.numel}

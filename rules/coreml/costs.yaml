# yaml-language-server: $schema=../../schema/rules.schema.json
# Estimated FLOPs, used for the shares of work in plans and reports. Any other op costs one FLOP per element of its
# result.
format: 2
costs:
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

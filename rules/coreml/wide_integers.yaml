# yaml-language-server: $schema=../../schema/rules.schema.json
# Integers beyond 32 bits, which stay outside Core ML. ../analyses/integers.yaml says how their `bound` is found.
format: 3
let:
  is_wide: any(t.dtype == 'int64' and t.bound > 2147483647 for t in tensors_used)
rules:
  - id: wide-integer
    summary: Core ML's integers have 32 bits
    why: >-
      A hash takes ordinary ids past them, although each of its constants fits. Once a remainder or a clamp has made the
      result small again, it goes back into Core ML.
    ops: ["*"]
    when: is_wide
    verdict: cpu
    reason: "an integer may reach {max([t.bound for t in tensors_used if t.dtype == 'int64'])}, which does not fit in 32 bits"
    help: >-
      If the values are smaller, clamp them at both ends or compute in int32. Use torch.iinfo(torch.int32) for sentinels.
      A sort that returns their positions needs stable=True.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.remainder(aten.mul(x, 100003), 1000)", x: [30000, 50000]}
      - {call: "aten.mul(x, 6000000000)", x: "i64[4]"}
      - {call: "aten.amax(aten.masked_fill(x, m, -9223372036854775808), [0])", x: "i64[2]", m: [true, true]}
      - {call: "aten.mul(aten.slice(x, 0, 1, 9223372036854775807), 6000)", x: "i64[4]", fires: false}
      - {call: "aten.mul(aten.clamp(x, 0, 1000), 100003)", x: [3, 50000], fires: false}

  - id: portable-integer-kernel
    summary: ExecuTorch's portable kernel for this op is wrong on some integers
    why: >-
      Its remainder takes the sign of the dividend. Its fmod and pow compute in float64, which is exact only up to 2^53.
      Only ExecuTorch's own runtime shows that, so an audit cannot.
    ops: [aten.remainder, aten.fmod, aten.pow.Tensor_Scalar]
    when: result.dtype in INTS and runs_outside()
    cases:
      remainder:
        ops: [aten.remainder.Scalar, aten.remainder.Tensor]
        when: result.dtype != 'uint8' and (result.dtype != 'int64' or result.bound < 2 ** 62)
        let:
          first: stock() if result.dtype == 'int64' else aten._to_copy(stock(), dtype='int64')
        reason: the divisor is added and the remainder taken again, which gives it the divisor's sign
        replace: stock(self=first + other)
      fmod:
        ops: [aten.fmod]
        when: self.dtype == 'int64' and (self.bound > 2 ** 53 or node.in_branch)
        reason: it is computed from a remainder, which is exact
        replace: aten.sign(self) * aten.remainder(abs(self), abs(other))
      pow:
        ops: [aten.pow.Tensor_Scalar]
        when: self.dtype == 'int64' and (result.bound > 2 ** 53 or node.in_branch) and 2 <= exponent <= 16
        reason: it is computed as a product, which is exact
        replace: aten.prod(aten.stack([self] * exponent), 0)
    verdict: repair
    examples:
      - {call: "aten.remainder(aten.mul(x, 100003), 1000)", x: [-30001, 50001], fires: remainder}
      - {call: "aten.mul(aten.remainder(aten._to_copy(x, dtype='int16'), 7), 0.5)", x: [-3, 9], fires: remainder}
      - {call: "aten.fmod(aten.mul(x, 1099511627791), 1000)", x: [-30001, 50001], fires: fmod}
      - {call: "aten.pow(x, 4)", x: [-30001, 50001], fires: pow}
      - {call: "[aten.remainder(x, 7), aten.fmod(x, 7), aten.pow(x, 2)]", x: [-3, 50001], fires: false, near: [remainder, fmod, pow]}

  - id: wide-integer-without-kernel
    summary: this op has no portable kernel, so on integers beyond 32 bits it is written with ops that have one
    ops: [aten.sort, aten.argsort, aten.cumprod]
    let:
      length: self.shape[dim]
    when: self.dtype == 'int64' and is_wide and self.rank > 0 and static(length) and length > 0
    cases:
      sort:
        ops: [aten.sort, aten.argsort]
        # Otherwise the order of equal elements is torch's own, which no other op gives.
        when: written('stable') and stable or node.op == 'aten.sort' and not used(1)
        let:
          values_and_indices: stable_sort(self, dim, descending)
        replace: values_and_indices if node.op == 'aten.sort' else values_and_indices[1]
      cumprod:
        ops: [aten.cumprod]
        when: result.dtype == 'int64' and length <= 64
        replace: aten.cat([aten.prod(aten.slice(self, dim, 0, n + 1), dim, True) for n in range(length)], dim)
    verdict: repair
    reason: rewritten with ops that have a portable kernel, since its integers may pass 32 bits
    examples:
      - {call: "aten.argsort(aten.mul(x, 100003), stable=True, dim=0, descending=True)", x: [50001, 3, 50001, 3], fires: sort}
      - {call: "aten.cumprod(x, 0)", x: [50001, 3, 30001], fires: cumprod}
      - {call: "[aten.sort(x)[0], aten.cumprod(aten.clamp(x, 0, 9), 0)]", x: [5, 3, 8], fires: false, near: [sort, cumprod]}

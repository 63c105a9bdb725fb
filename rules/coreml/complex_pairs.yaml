# yaml-language-server: $schema=../../schema/rules.schema.json
# Complex arithmetic on pairs of real tensors.
#
# A replacement reads its operands through view_as_real, and makes its result with aten.complex. Where the two meet,
# both go. So the pairs spread back from where the model turns real, and stop short of a complex tensor that is needed.
format: 2
groups:
  SPLITS: [aten.split, aten.split_with_sizes, aten.unbind]
  # Linear in each complex operand, with real coefficients.
  ON_EACH_PART: [aten.view, aten._unsafe_view, aten.permute, aten.transpose, aten.t, aten.unsqueeze, aten.squeeze,
    aten.expand, aten.slice, aten.select, aten.cat, aten.stack, aten.repeat, aten.tile, aten.clone, aten.alias,
    aten.detach, aten.lift_fresh_copy, aten.flip, aten.roll, aten.index,
    aten.index_select, aten.gather, aten.embedding, aten.index_put, aten.slice_scatter, aten.select_scatter, aten.pad,
    aten.constant_pad_nd, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.repeat_interleave, SPLITS]
  PRODUCTS: [aten.mul, aten.matmul, aten.mm, aten.bmm, aten.outer, aten.einsum]
let:
  # Whether nothing needs a result as a complex tensor.
  is_read_in_parts: >-
    all(r.dtype not in COMPLEX or not r.is_output and not r.is_new_state
    and all(u.op in ['aten.view_as_real', 'aten._assert_tensor_metadata'] for u in r.users) for r in results)
rules:
  - id: complex-as-pairs
    summary: Core ML has no complex tensors, so this is computed on the real and the imaginary part
    ops: [ON_EACH_PART, PRODUCTS, aten.add, aten.sub, aten.rsub, aten.div.Tensor, aten.div.Scalar, aten.reciprocal,
          aten.pow.Tensor_Scalar, aten.square, aten._conj, aten._conj_physical, aten.conj_physical, aten.exp, aten.polar,
          aten.view_as_complex, aten._to_copy, aten.copy, aten.where.self, aten.zeros, aten.new_zeros, aten.zeros_like]
    let:
      operands: tensors if node.op == 'aten.einsum' else args[:2]
      complex_count: sum([t.dtype in COMPLEX for t in operands])
      reals: stock_on([real(t) for t in inputs])
      imags: stock_on([imag(t) if t.dtype in COMPLEX else t for t in inputs])
      a: real(self)
      b: imag(self)
      c: real(other)
      d: imag(other)
      products: >-
        [stock(tensors=[p, q]) if node.op == 'aten.einsum' else stock(p, q)
        for p in [real(operands[0]), imag(operands[0])] for q in [real(operands[1]), imag(operands[1])]]
      part_dtype: "'float64' if result.dtype == 'complex128' else 'float32'"
      zero: aten.zeros(result.shape, dtype=part_dtype)
      # Divided by its peak, the divisor can be squared in float16.
      peak: aten.maximum(abs(real(args[-1])), abs(imag(args[-1])))
      unit: "[real(args[-1]) / peak, imag(args[-1]) / peak]"
      length: (unit[0] * unit[0] + unit[1] * unit[1]) * peak
    when: len(results) > 0 and result.dtype in COMPLEX and is_read_in_parts
    cases:
      each-part:
        ops: [ON_EACH_PART, PRODUCTS, aten.div.Tensor, aten.div.Scalar]
        when: >-
          dtype is None and not value and (complex_count == 1 and any(t.dtype in COMPLEX for t in inputs)
          and (node.op in PRODUCTS or self.dtype in COMPLEX) if node.op not in ON_EACH_PART
          else all(t.dtype not in FLOATS for t in inputs))
        replace: "[aten.complex(p, q) for p, q in zip(reals, imags)] if is_list(reals) else aten.complex(reals, imags)"
      product:
        ops: [PRODUCTS]
        when: len(operands) == 2 and (complex_count == 2 or not any(t.dtype in COMPLEX for t in inputs))
        replace: >-
          aten.complex(products[0] - products[3], products[1] + products[2]) if complex_count == 2
          else aten.complex(self * c, self * d)
      sum:
        ops: [aten.add, aten.sub, aten.rsub]
        when: is_int(alpha) or is_float(alpha)
        replace: aten.complex(stock(a, c), stock(b, d) if is_tensor(b) else stock(aten.zeros_like(a), d))
      quotient:
        ops: [aten.div.Tensor]
        when: is_tensor(other) and other.dtype in COMPLEX
        replace: aten.complex((unit[0] * a + unit[1] * b) / length, (unit[0] * b - unit[1] * a) / length)
      reciprocal: {ops: [aten.reciprocal], replace: "aten.complex(unit[0] / length, -unit[1] / length)"}
      square:
        ops: [aten.square, aten.pow.Tensor_Scalar]
        when: exponent in [None, 2]
        replace: aten.complex((a - b) * (a + b), a * b * 2)
      conjugate: {ops: [aten._conj, aten._conj_physical, aten.conj_physical], replace: "aten.complex(a, -b)"}
      exp: {ops: [aten.exp], replace: "aten.complex(aten.exp(a) * aten.cos(b), aten.exp(a) * aten.sin(b))"}
      polar: {ops: [aten.polar], replace: "aten.complex(args[0] * aten.cos(angle), args[0] * aten.sin(angle))"}
      viewed: {ops: [aten.view_as_complex], replace: "aten.complex(aten.select(self, -1, 0), aten.select(self, -1, 1))"}
      cast:
        ops: [aten._to_copy, aten.copy]
        replace: >-
          [aten.complex(broadcast(aten._to_copy(real(x), dtype=part_dtype), result.shape),
          aten._to_copy(imag(x), dtype=part_dtype) if x.dtype in COMPLEX else zero)
          for x in [self if src is None else src]][0]
      choice:
        ops: [aten.where.self]
        replace: aten.complex(aten.where(condition, a, c), aten.where(condition, b, d))
      zeros: {ops: [aten.zeros, aten.new_zeros, aten.zeros_like], replace: "aten.complex(zero, zero)"}
    verdict: repair
    examples:
      - call: >-
          [aten.view_as_real(aten.where(aten.gt(x, 0),
          aten.add(aten.div(aten.mul(aten.conj_physical(z), aten.polar(x, y)), aten.exp(z)), aten.zeros_like(z)),
          aten.sub(aten.square(aten.reciprocal(aten.mul(aten.flip(z, [0]), y))), aten._to_copy(x, dtype='complex64'))))
          for z in [aten.view_as_complex(aten.stack([x, y], -1))]]
        x: [1.0, -2.0, 0.5]
        y: [0.5, 1.5, -3.0]
        fires: [each-part, product, sum, quotient, reciprocal, square, conjugate, exp, polar, viewed, cast, choice, zeros]
      - call: aten.permute(aten.fft_rfft(x), [1, 0])
        x: f32[2,4]
        fires: false
        near: [each-part, product, sum, quotient, reciprocal, square, conjugate, exp, polar, viewed, cast, choice, zeros]

  - id: real-of-complex
    summary: a real result is computed from the two parts of its complex operand
    let:
      # Divided by their peak, the parts can be squared in float16.
      peak: aten.clamp(aten.maximum(abs(real(z)), abs(imag(z))), 1e-4 if precision == 'fp16' else 1e-30)
    when: z.dtype in COMPLEX and result.dtype not in COMPLEX
    cases:
      magnitude:
        match: abs(z)
        replace: aten.sqrt(aten.square(real(z) / peak) + aten.square(imag(z) / peak)) * peak
      power:
        match: [abs(z) ** 2, square(abs(z)), abs(z) * abs(z)]
        replace: aten.square(real(z)) + aten.square(imag(z))
      angle: {match: angle(z), replace: "aten.atan2(imag(z), real(z))"}
      cast: {match: "_to_copy(z, ...)", when: result.dtype != 'bool', replace: real(z)}
    verdict: repair
    evidence: [{grade: reproduced}]
    examples:
      - call: >-
          [[aten.abs(z), aten.pow(aten.abs(z), 2), aten.angle(z), aten._to_copy(z, dtype='float32')]
          for z in [aten.complex(x, y)]]
        x: [3.0, -2.0, 0.0]
        y: [4.0, 0.0, 0.0]
        fires: [magnitude, power, angle, cast]
      - {call: "aten.abs(aten.complex(x, y))", x: [3000.0, 0.003], y: [4000.0, 0.004], precision: fp16, fires: magnitude}
      - {call: "aten.pow(aten.abs(x), 2)", x: "f32[3]", fires: false, near: [magnitude, power, angle, cast]}

  - id: parts-of-pair
    summary: a complex tensor that is made only to be taken apart is not made
    let:
      parts: "[broadcast(t, z.shape) for t in [re, im]]"
    cases:
      one:
        match: select(view_as_real(z := complex(re, im)), last, which)
        when: last in [-1, z.rank]
        replace: parts[which]
      both: {match: "view_as_real(z := complex(re, im))", replace: "aten.stack(parts, -1)"}
      stored:
        match: [view_as_real(z), "select(view_as_real(z), ...)"]
        when: result.constant
        replace: stored()
      negated: {match: _neg_view(_), replace: -self}
    verdict: repair
    examples:
      - call: >-
          [[aten.view_as_real(z), aten.real(z), aten.imag(aten.conj(z)), aten.mul(x, aten.imag(c))]
          for z in [aten.complex(x, y)]]
        x: f32[2,3]
        y: f32[3]
        c: const c64[3]
        fires: [one, both, stored, negated]
      - {call: "aten.real(z)", z: "c64[3]", fires: false, near: [one, both, stored, negated]}

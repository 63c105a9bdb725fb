# yaml-language-server: $schema=../../schema/rules.schema.json
# Complex arithmetic on pairs of real tensors.
#
# A replacement reads its operands through view_as_real, and builds its result with aten.complex. Where one replacement
# feeds another, those two ops cancel. The rewriting therefore spreads backwards from where the model turns real, and
# stops at a tensor that is needed in complex form.
format: 3
groups:
  # These read one complex tensor, and are linear in it with real coefficients.
  ON_EACH_PART: [aten.view.default, aten._unsafe_view, aten.permute, aten.transpose, aten.t, aten.unsqueeze,
    aten.squeeze, aten.expand, aten.slice, aten.select, aten.repeat, aten.tile, aten.clone, aten.alias, aten.detach,
    aten.lift_fresh_copy, aten.flip, aten.roll, aten.index, aten.index_select, aten.gather, aten.embedding,
    aten.index_put, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.repeat_interleave, SPLITS]
  PRODUCTS: [aten.mul, aten.matmul, aten.mm, aten.bmm, aten.outer]
let:
  # The value that a fill op writes, under whichever name that op has for it.
  filler: "[v for v in [s, value, fill_value] if v is not None][0]"
rules:
  - id: complex-as-pairs
    summary: Core ML has no complex tensors, so this is computed on the real and the imaginary part
    ops: [ON_EACH_PART, JOINS, PRODUCTS, aten.einsum, aten.pad, aten.constant_pad_nd, aten.add, aten.sub, aten.rsub,
          aten.div.Tensor, aten.div.Scalar, aten.reciprocal, aten.pow.Tensor_Scalar, aten.square, aten._conj, aten._conj_physical,
          aten.conj_physical, aten.exp, aten.polar, aten.view_as_complex, aten._to_copy, aten.copy, aten.where.self,
          aten.where.ScalarSelf, aten.where.ScalarOther, aten.masked_fill, aten.fill, aten.full, aten.full_like,
          aten.new_full, aten.scalar_tensor, aten.zeros, aten.new_zeros, aten.zeros_like, aten.ones, aten.new_ones,
          aten.ones_like]
    when: len(results) > 0 and result.dtype in COMPLEX and is_read_in_parts
    cases:
      each-part:
        ops: [ON_EACH_PART]
        when: dtype is None and args[0].dtype in COMPLEX
        replace: on_each_part()
      joined: {ops: [JOINS], replace: "linear_in(args[0], src=src)"}
      padded: {ops: [aten.pad, aten.constant_pad_nd], replace: "linear_in(self, value=value)"}
      product:
        ops: [PRODUCTS]
        when: self.dtype in COMPLEX and args[1].dtype in COMPLEX
        replace: bilinear_in(self, args[1])
      by-real:
        ops: [aten.mul, aten.outer, aten.div.Tensor, aten.div.Scalar]
        when: args[1].dtype not in COMPLEX
        replace: linear_in(self)
      real-by:
        ops: [aten.mul, aten.outer]
        when: self.dtype not in COMPLEX
        replace: bilinear_in(self, args[1])
      einsum:
        ops: [aten.einsum]
        when: len(tensors) == 2
        replace: bilinear_in(tensors=tensors)
      unary-einsum:
        ops: [aten.einsum]
        when: len(tensors) == 1
        replace: linear_in(tensors=tensors)
      sum:
        ops: [aten.add, aten.sub, aten.rsub]
        when: (is_int(alpha) or is_float(alpha)) and (is_tensor(other) or static(other))
        replace: linear_in(self, other)
      quotient:
        ops: [aten.div.Tensor]
        when: is_tensor(other) and other.dtype in COMPLEX
        replace: complex_div(self, other)
      over-number:
        ops: [aten.div.Tensor, aten.div.Scalar]
        when: not is_tensor(other) and other.dtype in COMPLEX and other != 0
        replace: complex_div(self, other)
      reciprocal: {ops: [aten.reciprocal], replace: complex_reciprocal(self)}
      square:
        ops: [aten.square, aten.pow.Tensor_Scalar]
        when: exponent in [None, 2]
        replace: complex_square(self)
      conjugate: {ops: [aten._conj, aten._conj_physical, aten.conj_physical], replace: conjugate(self)}
      exp: {ops: [aten.exp], replace: complex_exp(self)}
      polar: {ops: [aten.polar], replace: "from_polar(args[0], angle)"}
      viewed: {ops: [aten.view_as_complex], replace: from_pairs(self)}
      cast: {ops: [aten._to_copy], replace: to_complex(self)}
      copied: {ops: [aten.copy], replace: to_complex(src)}
      choice:
        ops: [aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther]
        replace: linear_in(self=self, other=other)
      masked: {ops: [aten.masked_fill], replace: "linear_in(self, value=value)"}
      filled:
        ops: [aten.fill, aten.full, aten.full_like, aten.new_full, aten.scalar_tensor]
        replace: to_complex(filler)
      zeros: {ops: [aten.zeros, aten.new_zeros, aten.zeros_like], replace: to_complex(0)}
      ones: {ops: [aten.ones, aten.new_ones, aten.ones_like], replace: to_complex(1)}
    verdict: repair
    reason: computed on the real and the imaginary part, since Core ML has no complex tensors
    examples:
      - call: >-
          [aten.view_as_real(aten.where(aten.gt(x, 0),
          aten.add(aten.div(aten.mul(aten.conj_physical(z), aten.polar(x, y)), aten.exp(z)), aten.zeros_like(z)),
          aten.sub(aten.square(aten.reciprocal(aten.mul(aten.flip(z, [0]), y))), aten._to_copy(x, dtype='complex64'))))
          for z in [aten.view_as_complex(aten.stack([x, y], -1))]]
        x: [1.0, -2.0, 0.5]
        y: [0.5, 1.5, -3.0]
        fires: [each-part, product, by-real, sum, quotient, reciprocal, square, conjugate, exp, polar, viewed, cast, choice,
                zeros]
      - call: >-
          [aten.view_as_real(aten.cat([aten.constant_pad_nd(aten.div(z, 1 - 2j), [1, 0], 2.0), aten.mul(i, z), i,
          aten.masked_fill(z, aten.gt(i, 0), 3j), aten.copy(z, y), aten.full_like(z, 2 + 1j), aten.ones_like(z),
          aten.einsum('i,i->i', [z, aten.einsum('i->i', [z])])])) for z in [aten.complex(x, y)]]
        x: [1.0, -2.0]
        y: [0.5, 1.5]
        i: [0, 3]
        fires: [joined, padded, over-number, real-by, masked, copied, filled, ones, einsum, unary-einsum]
      - call: >-
          [aten.view_as_real(aten.bmm(b, b)) for z in [aten.complex(x, y)]
          for b in [aten.unsqueeze(aten.select_scatter(aten.mm(z, z), aten.select(z, 0, 0), 1, 1), 0)]]
        x: f32[2,2]
        y: f32[2,2]
        fires: [product, joined]
      # The same ops, where their results are needed in complex form.
      - call: >-
          [aten.flip(z, [0]), aten.cat([z, z]), aten.constant_pad_nd(z, [1, 0]), aten.mul(z, z), aten.mul(z, x),
          aten.mul(x, z), aten.einsum('i,i->i', [z, z]), aten.einsum('i->', [z]), aten.add(z, z), aten.div(z, z),
          aten.div(z, 2j), aten.reciprocal(z), aten.square(z), aten.conj_physical(z), aten.exp(z), aten.polar(x, x),
          aten.view_as_complex(x), aten._to_copy(x, dtype='complex64'), aten.copy(z, x), aten.where(m, z, z),
          aten.masked_fill(z, m, 0), aten.full_like(z, 2), aten.zeros_like(z), aten.ones_like(z)]
        x: f32[2]
        z: c64[2]
        m: [true, false]
        fires: false
        near: [each-part, joined, padded, product, by-real, real-by, einsum, unary-einsum, sum, quotient, over-number,
               reciprocal, square, conjugate, exp, polar, viewed, cast, copied, choice, masked, filled, zeros, ones]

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
    reason: computed from the two parts of its complex operand
    evidence: [{grade: reproduced}]
    examples:
      - call: >-
          [[aten.abs(z), aten.pow(aten.abs(z), 2), aten.angle(z), aten._to_copy(z, dtype='float32'),
          aten.square(aten.abs(z)), aten.mul(aten.abs(z), aten.abs(z))] for z in [aten.complex(x, y)]]
        x: [3.0, -2.0, 0.0]
        y: [4.0, 0.0, 0.0]
        fires: [magnitude, power, angle, cast]
      - {call: "aten.abs(aten.complex(x, y))", x: [3000.0, 0.003], y: [4000.0, 0.004], precision: fp16, fires: magnitude}
      - call: "[aten.pow(aten.abs(x), 2), aten.angle(x), aten._to_copy(x, dtype='int32'), aten._to_copy(z, dtype='complex128')]"
        x: f32[3]
        z: c64[3]
        fires: false
        near: [magnitude, power, angle, cast]

  - id: parts-of-pair
    summary: a complex tensor that is built only to be taken apart again is removed
    let:
      both_parts: "[broadcast(t, z.shape) for t in [re, im]]"
    cases:
      one:
        match: select(view_as_real(z := complex(re, im)), last, which)
        when: last in [-1, z.rank]
        replace: both_parts[which]
      both: {match: "view_as_real(z := complex(re, im))", replace: "aten.stack(both_parts, -1)"}
      stored:
        match: [view_as_real(z), "select(view_as_real(z), ...)"]
        when: result.constant
        replace: stored()
      negated: {match: _neg_view(_), replace: -self}
    verdict: repair
    reason: it reads the parts directly, so that no complex tensor is built
    examples:
      - call: >-
          [[aten.view_as_real(z), aten.real(z), aten.imag(aten.conj(z)), aten.mul(x, aten.imag(c))]
          for z in [aten.complex(x, y)]]
        x: f32[2,3]
        y: f32[3]
        c: const c64[3]
        fires: [one, both, stored, negated]
      - {call: "aten.real(z)", z: "c64[3]", fires: false, near: [one, both, stored]}

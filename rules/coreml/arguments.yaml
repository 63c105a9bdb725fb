# yaml-language-server: $schema=../../schema/rules.schema.json
# Arguments that export leaves out, and operands of rank 0.
format: 3
rules:
  - id: omitted-defaults
    summary: export drops trailing default arguments, and the converter requires them
    ops: [aten.mse_loss, aten.roll, FFTS]
    when: not (written('reduction') or written('dims') or written('norm'))
    verdict: repair
    reason: its default arguments are written out, since the converter requires them
    convert: stock_with_defaults()
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mse_loss(x, y)", x: "f32[4]", y: "f32[4]"}
      - {call: "aten.roll(x, [1])", x: "f32[2,3]"}
      - call: >-
          [aten.fft_irfft(aten.fft_ifft(aten.fft_fft(aten.fft_rfft(x)))),
          aten.fft_irfftn(aten.fft_ifftn(aten.fft_fftn(aten.fft_rfftn(x))))]
        x: f32[2,4]
        ignore: fft-as-products
      - {call: "aten.mse_loss(x, y, 2)", x: "f32[4]", y: "f32[4]", fires: false}

  - id: scalar-operand
    summary: the converter needs an axis, and the operand has rank 0
    ops: [aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.sum, aten.mean, aten.amax, aten.amin,
          aten.argmax, aten.argmin, aten.max.dim, aten.min.dim, aten.max.default, aten.min.default, aten.cumsum,
          aten.cumprod, aten.any, aten.all, aten.var, aten.std, aten.topk, aten.sort, aten.argsort, aten.logsumexp,
          aten.linalg_vector_norm, aten.linalg_norm, aten.mse_loss, aten.nan_to_num, REARRANGEMENTS, aten.gather,
          aten.index_select, aten.scatter, aten.scatter_add]
    let:
      built: >-
        stock(reshape(args[0], [1]), index=None if index is None else reshape(index, [-1]),
        src=None if src is None else reshape(src, [-1]))
    when: args[0].rank == 0 and k != 0
    cases:
      unchanged:
        ops: [REARRANGEMENTS]
        when: result.rank == 0
        convert: self
      magnitude:
        ops: [aten.linalg_vector_norm]
        when: ord != 0
        convert: abs(self)
      through-rank-1:
        when: node.op not in REARRANGEMENTS and (node.op != 'aten.linalg_vector_norm' or ord == 0)
        # A gather's result has the shape of its index, which may be dynamic.
        convert: >-
          [reshape(r, []) for r in built] if is_list(built)
          else reshape(built, result.shape if static(result.shape) else index.shape)
    verdict: repair
    reason: converted without the axis that the stock converter needs, since its operand has rank 0
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cos(aten.tile(aten.repeat(aten.expand(x, []), []), []))", x: "f32[]", fires: unchanged}
      - {call: "aten.mul(x, aten.repeat(aten.std(c), []))", x: "f32[2]", c: "const f32[2] = [1.0, 4.0]", fires: unchanged}
      - {call: "aten.linalg_vector_norm(x, 1e-5)", x: "f32[] = -0.8", fires: magnitude}
      - {call: "aten.linalg_vector_norm(x, 3)", x: "f32[2]", fires: false, near: magnitude}
      - {call: "aten.amin(x, [0])", x: "f32[]", fires: through-rank-1}
      - {call: "aten.max(x, 0)", x: "f32[]", fires: through-rank-1}
      - {call: "aten.gather(x, 0, i)", x: "f32[]", i: "i64[2..8] = 0", fires: through-rank-1}
      - {call: "aten.amin(aten.expand(x, [2]), [0])", x: "f32[]", fires: false, near: [unchanged, through-rank-1]}

  - id: scalar-view
    summary: a view to rank 0, or a scalar read from a tensor, is converted with its input's rank
    ops: [aten.view.default, aten._unsafe_view, aten._local_scalar_dense]
    when: result.rank == 0 and self.rank > 0
    verdict: repair
    reason: reshaped to rank 0, where the stock converter keeps its input's rank
    convert: reshape(self, [])
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.stack([aten.view(x, []), y])", x: "f32[1,1]", y: "f32[]"}
      - {call: "aten.add(x, aten._local_scalar_dense(i))", x: "f32[2]", i: [3]}
      - {call: "aten.cos(aten.view(x, [1]))", x: "f32[1,1]", fires: false}

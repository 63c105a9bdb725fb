# yaml-language-server: $schema=../../schema/rules.schema.json
# Complex tensors that complex_pairs.yaml and fourier.yaml did not rewrite. coremltools supports them in only a few ops.
format: 3
rules:
  - id: complex-edge
    summary: a Core ML model cannot take or return a complex tensor
    scope: boundary
    when: value.dtype in COMPLEX
    verdict: cpu
    reason: the complex tensor `{value.name}` would cross the delegate boundary
    help: Keep real and imaginary parts as two real tensors.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.fft_rfft(x, 8, 0)", x: "f32[8]"}
      - {call: "aten.fft_irfft(aten.fft_rfft(x, 8, 0))", x: "f32[8]", ignore: fft-as-products, fires: false}

  - id: complex-operand
    summary: only abs and the FFTs convert with complex tensors
    ops: ["*"]
    except_ops: [aten.abs, FFTS, aten.stft]
    when: any(t.dtype in COMPLEX for t in tensors_used)
    verdict: cpu
    help: Keep real and imaginary parts as two real tensors.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.fft_irfft(aten._to_copy(x, dtype='complex64'))", x: "f32[4]", ignore: fft-as-products}
      - {call: "aten.fft_irfft(aten.fft_rfft(x, 8, 0))", x: "f32[8]", ignore: fft-as-products, fires: false}

  - id: fft-arguments
    summary: the FFT converters need a static float or complex input of the right kind, and no norm
    ops: [FFTS, aten.stft]
    when: >-
      norm is not None or not static(self.shape) or self.dtype not in ['float32', 'complex64']
      or node.op in INVERSE_FFTS and self.dtype not in COMPLEX
      or node.op == 'aten.stft' and result.dtype not in COMPLEX
    verdict: decompose
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/e18c13a1ded61496a2926b85d54748b1d2446e08"}]
    examples:
      - {call: "aten.fft_irfft(x)", x: "f32[2,5]", ignore: fft-as-products}
      - {call: "aten.fft_irfft(aten.fft_rfft(x))", x: "f32[2,8]", ignore: fft-as-products, fires: false}

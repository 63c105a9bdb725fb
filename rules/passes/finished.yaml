# yaml-language-server: $schema=../../schema/rules.schema.json
# Conditions that a program must meet after all passes have run.
format: 3
rules:
  - id: repeated-output
    summary: an output that is an input or another output under a second name fails at run time
    why: Copies convert to no op at all, and the passes remove no-ops and merge duplicate ops.
    scope: mil
    before: saving
    when: len(distinct(inputs + outputs)) < len(inputs + outputs)
    verdict: repair
    reason: an output repeats an input or another output, so it gets an op of its own
    passes: {add: [coreml_rules::distinct_outputs]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2184"}]
    examples:
      - {call: "[[y, aten.clone(y)] for y in [aten.mul(x, 2)]]", x: "f32[4]", precision: fp16}
      - {call: "[aten.cos(aten.exp(x)), aten.cos(aten.exp(x))]", x: "f32[4]", precision: fp16}
      - {call: "[[y, aten.relu(y)] for y in [aten.relu(x)]]", x: "f32[4]"}
      - {call: "[aten.mul(aten.clone(x), 2), aten.mul(x, 3)]", x: "f32[4]", fires: false}

  - id: repeated-name
    summary: an output takes the name of the input that it was copied from, which crashes the pass that checks names
    why: >-
      A copy converts to no op at all, and the cast that a bool or integer output needs then inherits its operand's
      name.
    scope: mil
    before: common::dedup_op_and_var_names
    when: len(distinct([t.name for t in inputs + outputs])) < len(distinct(inputs + outputs))
    verdict: repair
    reason: an output has the same name as another value, so it is renamed
    passes: {add: [coreml_rules::distinct_names]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "[aten.alias(m), aten.cos(x)]", m: "bool[4]", x: "f32[4]"}
      - {call: "[aten.logical_not(m), aten.cos(x)]", m: "bool[4]", x: "f32[4]", fires: false}

  - id: built-rank-above-5
    summary: a converter builds a tensor of more than 5 dims, which coremltools rejects after its passes
    why: >-
      Reshapes, transposes, copies and casts are exempt. A pass turns a chain of reshapes and transposes into steps of
      lower rank, and the copies and casts in the chain cancel.
    scope: mil
    before: partitioning
    ops: ["*"]
    except_ops: [mil.reshape, mil.transpose, mil.identity, mil.cast]
    when: any(t.rank > 5 for t in results)
    verdict: cpu
    reason: the converter builds a {node.op} of rank {result.rank}, and Core ML's limit is 5
    help: Merge dims that the op treats alike.
    examples:
      - {call: "mil.expand_dims(x=x, axes=[0])", x: "f32[2,1,2,1,2]"}
      - {call: "mil.reshape(x=x, shape=[1, 2, 1, 2, 1, 2])", x: "f32[2,1,2,1,2]", fires: false}

  - id: built-without-constant
    summary: a converter passes a computed tensor where MIL needs a constant, which coremltools rejects after its passes
    why: The result of a dequantize is exempt, since a pass turns a dequantize of constant integers into a constant.
    scope: mil
    before: partitioning
    ops: ["*"]
    let:
      computed: "[t for t in node.fixed_inputs if not t.constant and (t.producer is None or t.producer.op != 'mil.dequantize')]"
    when: len(computed) > 0
    verdict: cpu
    reason: "{node.op} needs a constant where the converter gives it a computed {computed[0]}"
    help: Make the operand a parameter or a buffer.
    examples:
      - call: mil.layer_norm(x=x, axes=[-1], gamma=mil.abs(x=mil.constexpr_blockwise_shift_scale(data=w, scale=s)))
        x: f32[2,4]
        w: const i8[4]
        s: const f32[1]
      - {call: "mil.layer_norm(x=x, axes=[-1], gamma=g)", x: "f32[2,4]", g: "const f32[4]", fires: false}

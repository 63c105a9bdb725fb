# yaml-language-server: $schema=../../schema/rules.schema.json
# The compute units that a model file allows Core ML to use.
format: 3
rules:
  - id: ane-compute-units
    summary: the model's compute units exclude the Neural Engine
    scope: mil
    ops: ["*"]
    when: node.compute_units in ['cpu_only', 'cpu_and_gpu']
    verdict: not_ane
    reason: the model's compute units are {node.compute_units}
    help: >-
      Lower with --compute-units cpu_and_ne or all. For export_llm, whose default is cpu_only, set
      backend.coreml.compute_units. --ignore ane-compute-units shows what else would keep ops off the Neural Engine.
      If a rule took it out of this delegate's compute units, the plan says why.
    evidence:
      - grade: documented
        source: the class ComputeUnit in coremltools/__init__.py
    examples:
      - {call: "aten.relu(x)", x: "f32[4]", compute_units: cpu_only}
      - {call: "mil.relu(x=x)", x: "f16[4]", compute_units: cpu_and_gpu}
      - {call: "mil.relu(x=x)", x: "f16[4]", compute_units: cpu_and_ne, fires: false}

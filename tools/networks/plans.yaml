# Counts from compute plans that others published, model-transcribed. The compute units were the CPU and the Neural
# Engine, or all for the first. `ops` counts the ops that the plan gives a device, and `ane` those on the Neural Engine.
# A plan without ops is one whose compiler failed. The joints' sizes are inferred.
- name: mobilenet-edgetpu
  builder: mobilenet_edgetpu
  chip: M1
  os: macOS 14.5
  ops: 118
  ane: 114
  source: https://github.com/freedomtan/coreml_modelc_profling/blob/502bfb59f085b0bc489bfef208aa5bf7c324e929/without_compute_plan_2.csv
  licence: BSD-3-Clause
- name: depth-anything-2s
  builder: depth_anything_2
  chip: M1
  os: macOS 27
  ops: 357
  ane: 352
  source: https://github.com/jvcleave/DepthStudies/blob/5e202c4b88c0d751b6894186b512cfa1c5d0e704/studies/apple-silicon-depth-optimization/compute-plans/depth-anything-v2-small-448x336.md
  licence: none found; counts only
- name: lewm-fp16
  builder: lewm
  chip: M5
  ops: 361
  ane: 361
  source: https://github.com/thomasblc/lewm-neural-engine/blob/877eff6dbb66a592bcbaba4e2be285eb958d2bc0/data/analyses/exp013-placement-codages.json
  licence: CC BY 4.0, Thomas Blanc
- name: lewm-int4-blocks
  builder: lewm
  arguments: [32]
  chip: M5
  ops: 361
  ane: 150
  source: https://github.com/thomasblc/lewm-neural-engine/blob/877eff6dbb66a592bcbaba4e2be285eb958d2bc0/data/analyses/exp013-placement-codages.json
  licence: CC BY 4.0, Thomas Blanc
- name: rnnt-joint-4MB
  builder: transducer_joint
  arguments: [1025]
  chip: M5
  os: macOS 26
  ops: 12
  ane: 0
  source: https://github.com/FluidInference/FluidAudio/blob/0bbe422b1cb28ee909abcf85ab9543298ef97fba/Documentation/ANE_Profiler.md
  licence: Apache-2.0
- name: rnnt-joint-19MB
  builder: transducer_joint
  arguments: [13088]
  chip: M5
  os: macOS 26
  ops: 12
  ane: 12
  source: https://github.com/FluidInference/FluidAudio/blob/0bbe422b1cb28ee909abcf85ab9543298ef97fba/Documentation/ANE_Profiler.md
  licence: Apache-2.0
- name: qwen3-0.6b-prefill
  builder: qwen3_prefill
  chip: M5
  os: macOS 26
  ops: 1919
  ane: 1918
  source: https://github.com/FluidInference/mobius/blob/c8d5ab14beed81b184409abde1fdfe9b254feb84/models/llm/qwen3-0.6b/coreml/README.md
  licence: Apache-2.0
- name: qwen3-state-flexible
  builder: qwen3_flexible_decoder
  chip: M5
  os: macOS 26
  ops: 0
  ane: 0
  source: https://github.com/FluidInference/mobius/blob/c8d5ab14beed81b184409abde1fdfe9b254feb84/models/llm/qwen3-0.6b/coreml/README.md
  licence: Apache-2.0
- name: lfm2.5-state
  builder: lfm2
  chip: M4  # The source says only that it is a Mac.
  os: macOS 26
  ops: 992
  ane: 970
  source: https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/LFM2_CONVERSION_FINDINGS.md
  licence: MIT

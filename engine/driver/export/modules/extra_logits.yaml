format: 3
rules:
  - id: export-extra-logits
    summary: each token that only the tokenizer has gets a logit of minus infinity
    modules: [extra_logits_outside_coreml]
    verdict: cpu
    reason: the LLM runner reads a logit for each of the tokenizer's tokens, and the model has fewer

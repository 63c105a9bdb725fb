"""RulesPartitioner, and all that touches ExecuTorch's lowering and coremltools' converter."""

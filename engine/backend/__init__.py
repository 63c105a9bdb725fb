"""The adapters to coremltools and to ExecuTorch, and the compression of weights."""

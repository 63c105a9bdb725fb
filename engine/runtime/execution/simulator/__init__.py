"""A Core ML backend for ExecuTorch's runtime on machines without Core ML. It runs delegates in the MIL interpreter."""

"""The adapter to ExecuTorch's lowering: keeping ops from decomposition, tagging, and saving the file."""

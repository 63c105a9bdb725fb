"""All that knows how ExecuTorch lowers: keeping ops whole, tagging, and saving the file."""

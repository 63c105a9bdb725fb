"""Checks that travel with a .pte: calls with eager's results, replayed on ExecuTorch's runtime without the model."""

"""Answers a prompt, a sound or a picture from an export folder, on ExecuTorch's runtime."""

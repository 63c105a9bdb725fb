"""What a result should be: the comparison of two results, and a reference interpreter for Core ML's programs."""

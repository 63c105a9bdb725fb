"""The one comparison of two results, the one perturbation of a run, generated inputs, and every threshold."""

"""The Neural Engine: which ops of a converted program are eligible, which go there, and why."""

"""The Neural Engine: which ops of a converted program are eligible, and why."""

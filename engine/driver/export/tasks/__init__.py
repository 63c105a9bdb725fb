"""For each task: its methods, its samples, and what the published model answers."""

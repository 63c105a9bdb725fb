"""From verdicts to partitions, and the Plan that records both."""

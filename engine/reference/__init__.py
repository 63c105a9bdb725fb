"""What a converted program computes, on any machine: a MIL interpreter and the comparison with eager."""

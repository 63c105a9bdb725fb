"""The named algorithms that a node rule's `replace:` calls. Each builds an op's result from simpler ATen ops."""

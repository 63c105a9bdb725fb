"""What a node rule's `replace:` builds with: ATen ops that add themselves to the graph, and helpers over them."""

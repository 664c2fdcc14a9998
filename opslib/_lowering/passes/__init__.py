"""What is done to a graph's tasks as a whole. No pass changes a byte of the results."""

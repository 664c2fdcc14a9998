// Stands in a plan where the host decides which launch comes next.
KERNEL {}

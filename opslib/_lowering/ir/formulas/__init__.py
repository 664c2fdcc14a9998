"""Element-wise formulas: how they are traced, and those that several families share."""

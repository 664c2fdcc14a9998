"""For each operator, a function that draws a valid case for a given dtype."""

"""8-bit and bfloat16 products on Intel's matrix unit."""

"""8-bit products on Intel's matrix unit."""

"""Float products with so few rows or filters that packing would not pay."""

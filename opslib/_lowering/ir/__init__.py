"""The language between operators and backends: tensors, formulas, tasks and plans."""

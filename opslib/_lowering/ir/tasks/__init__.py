"""Tasks: the few generic computations that all operators come down to.

A backend implements these, and knows nothing of layouts, activations or quantization.

A task writes the tensors in its ``dst`` and ``kept``, and reads those in its other fields. Tensors
are dense, except in a task whose method ``takes(field, tensor)`` accepts a strided one for that
field. A task that ``runs_in_place`` may write an output over a source.
"""

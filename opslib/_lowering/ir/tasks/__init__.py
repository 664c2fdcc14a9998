"""Tasks: the few generic computations that all operators come down to.

A backend implements these, and knows nothing of layouts, activations or quantization.

A task writes the tensors in its ``dst``, and reads those in its other fields. One with a ``pitch``
writes a part of a wider tensor: the rows of ``dst``, along its last axis, start that many elements
apart. One that ``runs_in_place`` may write ``dst`` over its source.
"""

"""How far an output may be from the reference's.

A float result is allowed an error before its activation, and another for the activation. The
interval that remains is rounded to the output's type, so float16 gets no allowance of its own.
"""

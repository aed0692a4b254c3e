"""Forward-mode differentiation, from IR to IR. `tangents.py` is the core; `functions.py` and `kernels.py` use it."""

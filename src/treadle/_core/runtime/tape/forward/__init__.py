"""Forward mode over a tape, and over its backward pass. `products.py` has `jvp` and `hvp`. It loads on first use."""

"""The matrix products, by the BLAS that comes with NumPy."""

import numpy as np

gemm = matmul = matvec = np.matmul

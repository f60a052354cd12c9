"""The matrix products on NumPy's OpenBLAS."""

import numpy as np
from workloads import Run


def gemm(m: int, k: int, n: int) -> Run:
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    product = np.empty((m, n), np.float32)
    return lambda: np.matmul(a, b, out=product)

"""An FFT and a Cholesky factorization in PyTorch, each with its gradient for a given gradient of the result.

Both are calls of MKL, so `torch.compile` has nothing to fuse.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from workloads import Run

SIGNALS = 64


def with_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Run:
    dy = torch.randn_like(function(x))
    x.requires_grad_()
    return lambda: torch.autograd.grad(function(x), x, dy)


def fft(length: int) -> Run:
    return with_gradient(torch.fft.fft, torch.randn(SIGNALS, length, dtype=torch.complex64))


def cholesky(side: int) -> Run:
    x = torch.randn(side, side)
    return with_gradient(torch.linalg.cholesky, x @ x.T / side + torch.eye(side))

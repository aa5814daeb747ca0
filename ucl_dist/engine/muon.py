"""Muon (Jordan et al., 2024), which moves a weight equally far along every direction of its gradient's momentum.

PyTorch's own takes no convolutions and always rounds to bf16, which would set two process counts apart in fp64.
"""

import math

import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the odd polynomial that takes every singular value towards 1
ITERATIONS = 5
LEAST_NORM = 1e-7
ADAM_STEP = 0.2  # the root mean square of a step of AdamW, over its rate, to which Liu et al., 2025, scale Muon's


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return about U V^T of the matrix U S V^T, by Newton-Schulz iteration in `dtype`."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    a, b, c = COEFFICIENTS
    result = (matrix / matrix.norm().clamp(min=LEAST_NORM)).to(dtype)
    for _ in range(ITERATIONS):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result.to(matrix.dtype)


def move(weight: Tensor, direction: Tensor, lr: float | Tensor, decay: float, dtype: torch.dtype) -> None:
    """Decay a weight and take one step. Its matrix has a row for each output."""
    channels_last = direction.movedim(1, -1)  # the order in which a convolution's weight lies in memory
    matrix = orthogonalised(channels_last.flatten(1), dtype)
    matrix *= lr * ADAM_STEP * math.sqrt(max(matrix.shape))
    weight.mul_(1 - lr * decay).sub_(matrix.unflatten(1, channels_last.shape[1:]).movedim(-1, 1))

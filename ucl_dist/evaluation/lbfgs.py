"""L-BFGS for a convex loss that is worked out in fp32.

Near the minimum such a loss changes by less than its rounding, and PyTorch's solver stops there: early enough for the
order of the rows to change predictions. This one goes by the slope, as in Hager and Zhang's approximate Wolfe test.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

HISTORY = 20
HALVINGS = 30
PATIENCE = 50  # steps without a smaller gradient, after which one within `NEAR` tolerances is taken for rounding
NEAR = 100
ROUNDING = 1e-6  # the share by which the loss may seem to rise
OVERSHOOT = 0.8  # the steepest rise that a step may end on, as a share of the fall that it began with


def minimise(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]], point: Tensor, tolerance: float, iterations: int
) -> tuple[Tensor, bool]:
    """`evaluate` gives a point's loss and gradient. Also returns whether the gradient's norm fell far enough."""
    history = deque[tuple[Tensor, Tensor, Tensor]](maxlen=HISTORY)
    loss, gradient = evaluate(point)
    norms = []
    for _ in range(iterations):
        norms.append(float(gradient.norm()))
        has_stalled = min(norms) < min(norms[-PATIENCE:]) <= NEAR * tolerance
        if norms[-1] <= tolerance or has_stalled:
            return point, True
        step = -_times_inverse_hessian(gradient, history)
        for _ in range(HALVINGS):
            new_loss, new_gradient = evaluate(point + step)
            if new_loss <= loss * (1 + ROUNDING) and _dot(new_gradient, step) <= -OVERSHOOT * _dot(gradient, step):
                break
            step /= 2
        else:
            break
        change = new_gradient - gradient
        curvature = _dot(step, change)
        if curvature > 0:
            history.append((step, change, curvature))
        point, loss, gradient = point + step, new_loss, new_gradient
    return point, norms[-1] <= NEAR * tolerance


def _times_inverse_hessian(gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """Find the next direction by the two-loop recursion."""
    if not history:
        return gradient / gradient.norm().clamp(min=1)
    vector = gradient.clone()
    shares = []
    for step, change, curvature in reversed(history):
        shares.append(_dot(step, vector) / curvature)
        vector.addcmul_(change, shares[-1], value=-1)
    _, change, curvature = history[-1]
    vector *= curvature / _dot(change, change)
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        vector.addcmul_(step, share - _dot(change, vector) / curvature)
    return vector


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a.flatten() @ b.flatten()

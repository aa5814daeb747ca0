"""Reading a tensor from the device without waiting for the work that is queued after it."""

import torch
from torch import Tensor


class Readback:
    """The copy is queued at once, and `wait` waits for that alone."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.Event() if tensor.is_cuda else None
        if self._done:
            self._done.record()

    def wait(self) -> Tensor:
        if self._done:
            self._done.synchronize()
        return self._copy

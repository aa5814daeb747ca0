"""Random numbers that belong to a crop, wherever it is made and with whichever others."""

import math
import zlib

import torch
from torch import Tensor

MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)  # SplitMix64's, as signed numbers
STRIDE = 0x9E3779B97F4A7C15 - 2**64
BITS = 23  # so that the middle of each step is exact in fp32


def mixed(numbers: Tensor) -> Tensor:
    """Hash 64-bit integers. The high bits of the result are the better ones."""
    for factor, shift in zip(MIXERS, (30, 27), strict=True):
        numbers = (numbers ^ ((numbers >> shift) & (2 ** (64 - shift) - 1))) * factor
    return numbers


class Draws:
    """Each number is a hash of its crop's key, its purpose and its place, so no draw changes another."""

    def __init__(self, keys: Tensor, owner: str) -> None:
        """`keys` has an int64 for each crop. The same purpose gives another `owner` other numbers."""
        self._keys = keys
        self._owner = owner

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Return [crops, *shape] in fp32, strictly between 0 and 1."""
        salt = zlib.crc32(f"{self._owner} {purpose}".encode())
        places = torch.arange(math.prod(shape), device=self._keys.device) * STRIDE
        bits = mixed(mixed(mixed(self._keys) + salt)[:, None] + places)
        steps = (bits >> (64 - BITS)) & (2**BITS - 1)
        return ((steps.float() + 0.5) / 2**BITS).view(len(self._keys), *shape)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """Return [crops, *shape] in fp32, from the standard normal distribution."""
        return math.sqrt(2) * (2 * self.uniform(purpose, *shape) - 1).erfinv()

    def permutation(self, purpose: str, count: int) -> Tensor:
        """Return [crops, count]: for each crop, the numbers below `count` in a random order."""
        return self.uniform(purpose, count).argsort(dim=1, stable=True)

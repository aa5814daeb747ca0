"""Randomness as a function of position, so that there is no generator state to save or to split."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return a generator with the same draws for the same arguments, and independent draws for any others."""
    key = (zlib.crc32(purpose.encode(errors="surrogateescape")), len(position), *map(int, position))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))

"""Host memory that threads decode images into, one image a slot."""

import numpy as np


class Slots:
    """They lie in one array, so that a CPU can crop the images where they are."""

    def __init__(self, count: int, size: int) -> None:
        self.bytes = np.empty((count + 1, size), np.uint8)  # the last row is the slack that `Images` needs

    def __getitem__(self, slot: int) -> np.ndarray:
        return self.bytes[slot]

    def make_writable(self, slots: list[int]) -> None:
        """The cache calls this before it hands these slots to its threads."""

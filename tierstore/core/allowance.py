"""The disk's write budget."""

import numpy as np

_DAY = 24 * 3600e6  # Microseconds
_RESERVE = 1 / 144  # Of a day's budget: ten minutes' worth
_RECENT = 256


class Allowance:
    """Earns `budget` bytes a day, starts with its reserve, and saves up to a day's worth.

    While more than the reserve is left, all is written. The less is left of it, the likelier to come back a prompt
    must be, among the recent ones: with a quarter left, among the best quarter.
    """

    def __init__(self, budget: int, now: int) -> None:
        self.budget = budget
        self._bytes, self._time = budget * _RESERVE, now
        self._recent, self._asked = np.zeros((2, _RECENT)), 0  # Chances, and sizes

    def left(self, now: int) -> float:
        self._bytes = min(self.budget, self._bytes + self.budget * (now - self._time) / _DAY)
        self._time = now
        return self._bytes

    def spend(self, size: int) -> None:
        self._bytes -= size

    def favors(self, chance: float, size: int, now: int) -> bool:
        """Whether to write so many bytes, which will be used again with this chance."""
        self._recent[:, self._asked % _RECENT] = chance, size
        self._asked += 1
        chances, sizes = self._recent
        return bool(sizes[chances > chance].sum() * self.budget * _RESERVE < sizes.sum() * self.left(now))

"""Learns how likely a prefix is to be used again at each idle age, from the prefixes that were and were not.

The model is an online Poisson regression. Age is cut into bins, two to a doubling. The log of the returns to expect in
a bin is a sum of weights: for the bin, for each trait, for each trait at that rough age, and for how far the bin is
from the prefix's own past gaps. With no weights learned, older is worse, as in LRU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore.native import compiled_brief

SLOTS = 1 << 15  # The prefixes that can be watched at once
GROUPS = 3  # Prefixes in different groups share no weights
TRAITS, VALUES = 7, 32  # A prefix has this many traits, each a number below VALUES
NO_GAP = -1.0

_BINS = 48
_EDGES = np.concatenate([[0], 0.25 * 2 ** (np.arange(_BINS) / 2)])  # Up to 5 weeks
_UNTRAINED = np.log(0.1 * np.diff(_EDGES) / (_EDGES[1:] + 30))
_ROUGH = 4  # Bins to a rough age
_ROUGH_AGES = _BINS // _ROUGH + 1
_NEAR = 12  # Bins on either side of a past gap that are told apart
_TERMS = 1 + 2 * TRAITS + 4

# A weight moves by its error over the returns that it has seen. It starts with a few, so that one return proves little,
# and stops counting at _MOST_EVIDENCE, so that it can follow a change of traffic.
_FIRST_EVIDENCE = np.array([5.0] + [10.0] * TRAITS + [15.0] * TRAITS + [10.0] * 4)
_MOST_EVIDENCE = 1000.0
_STEPS = np.array([1.0] + [0.5] * (_TERMS - 1))
_SWEEP = 128  # The prefixes whose waiting is learned from at each request
_SAMPLE = 2048  # Among more prefixes than this, the worst of a sample is bad enough
_DOUBT = 1.5  # Estimates are noisy, so the oldest prefix is taken for the worst unless another is this much worse
_FEW_RETURNS = 30  # Until about this many have been seen, the doubt is far greater

_WATCHED = np.dtype(
    [
        ("since", np.float64),  # The last use
        ("learned", np.float64),  # The age up to which its waiting has been learned from
        ("density", np.float64),
        ("good_until", np.float64),  # When `density` must be worked out again
        ("group", np.uint8),
        ("traits", np.uint8, TRAITS),
        ("gaps", np.int8, 2),  # As bins
    ],
    align=True,
)


class Hazard:
    """Watches prefixes, each in a slot. Times are in seconds, and the caller moves `now`."""

    def __init__(self) -> None:
        self.now = 0.0
        self._watched = np.zeros(SLOTS, _WATCHED)
        self._weights = np.zeros((GROUPS, _TERMS, VALUES * _ROUGH_AGES, 2))  # Each with its evidence
        self._end = self._next = self._turn = self._returns = 0

    def watch(self, slot: int, since: float, group: int, traits: tuple[int, ...], gaps: tuple[float, float]) -> None:
        """Begin to wait for a prefix that was last used at `since`."""
        self._end = max(self._end, slot + 1)
        _watch(self._watched, slot, since, self.now, group, traits, gaps)

    def returned(self, slot: int) -> None:
        self._returns += 1
        _learn(self._watched, slot, slot + 1, self._weights, self.now, True)

    def sweep(self) -> None:
        """Learn from the next few prefixes that they have not come back yet."""
        start = self._next if self._next < self._end else 0
        self._next = min(start + _SWEEP, self._end)
        _learn(self._watched, start, self._next, self._weights, self.now, False)

    def worst(self, among: NDArray[np.bool_], count: int) -> int:
        """Which of `count` marked slots promises the fewest hits for the time that it would be held. -1 if none is."""
        self._turn += 1
        step, doubt = count // _SAMPLE + 1, _DOUBT * (1 + (_FEW_RETURNS / (1 + self._returns)) ** 2)
        return _worst(self._watched, self._weights, among[: self._end], self._turn % step, step, self.now, doubt)

    def chance(self, slot: int, within: float) -> float:
        """The chance that a prefix comes back before it has been idle for so long."""
        return _chance(self._watched, slot, self._weights, within)


@compiled_brief
def _bin(age: float) -> int:
    return 0 if age < _EDGES[1] else min(_BINS - 1, int(2 * np.log2(age / _EDGES[1])) + 1)


@compiled_brief
def _watch(watched: Any, slot: int, since: float, now: float, group: int, traits: Any, gaps: Any) -> None:
    one = watched[slot]
    one.since, one.learned, one.good_until, one.group = since, now - since, 0, group
    for i in range(TRAITS):
        one.traits[i] = min(traits[i], VALUES - 1)
    for i in range(2):
        one.gaps[i] = -1 if gaps[i] == NO_GAP else _bin(gaps[i])


@compiled_brief
def _cell(one: Any, term: int, at: int) -> int:
    """Which of a term's weights applies to a prefix in an age bin."""
    if term == 0:
        return at
    if term <= TRAITS:
        return int(one.traits[term - 1])
    if term <= 2 * TRAITS:  # Rough ages begin at a different bin for each trait, which smooths their sum.
        return int(one.traits[term - 1 - TRAITS]) * _ROUGH_AGES + (at + term % _ROUGH) // _ROUGH
    gap, rough = one.gaps[term % 2], term >= _TERMS - 2
    distance = _NEAR + max(-_NEAR, min(_NEAR, at - gap + rough))
    return 0 if gap < 0 else 1 + (distance // 3 if rough else distance)


@compiled_brief
def _returns(one: Any, weights: Any, at: int) -> float:
    """The returns to expect over the whole of a bin."""
    total = _UNTRAINED[at]
    for term in range(_TERMS):
        total += weights[one.group, term, _cell(one, term, at), 0]
    return np.exp(max(-30.0, min(total, 3.0)))


@compiled_brief
def _learn(watched: Any, start: int, end: int, weights: Any, now: float, returned: bool) -> None:
    for slot in range(start, end):
        one = watched[slot]
        age = min(now - one.since, _EDGES[-1])
        if not returned and age < 1.1 * one.learned:
            continue
        last = _bin(age)
        for at in range(_bin(one.learned), last + 1):
            waited = max(0.0, min(age, _EDGES[at + 1]) - max(one.learned, _EDGES[at]))
            expected = _returns(one, weights, at) * waited / (_EDGES[at + 1] - _EDGES[at])
            seen = 1.0 if returned and at == last else 0.0
            for term in range(_TERMS):
                cell = _cell(one, term, at)
                evidence = min(_MOST_EVIDENCE, weights[one.group, term, cell, 1] + (seen + expected) / 2)
                weights[one.group, term, cell, 1] = evidence
                weights[one.group, term, cell, 0] += (
                    _STEPS[term] * (seen - expected) / (_FIRST_EVIDENCE[term] + evidence)
                )
        one.learned = age


@compiled_brief
def _density(one: Any, weights: Any, age: float) -> float:
    """The best ratio, over every time at which it could be given up, of expected hits to expected time held."""
    best, hits, held, waiting = 0.0, 0.0, 0.0, 1.0
    for at in range(_bin(age), _BINS):
        width = _EDGES[at + 1] - _EDGES[at]
        rate = _returns(one, weights, at) / width
        back = waiting * -np.expm1(-rate * max(width / 2, min(width, _EDGES[at + 1] - age)))
        hits, held, waiting = hits + back, held + back / rate, waiting - back
        best = max(best, hits / held)
        if hits + waiting <= best * held:
            break
    return best


@compiled_brief
def _worst(watched: Any, weights: Any, among: Any, start: int, step: int, now: float, doubt: float) -> int:
    worst, oldest, lowest, first = -1, -1, np.inf, np.inf
    for slot in range(start, len(among), step):
        if not among[slot]:
            continue
        one = watched[slot]
        if now >= one.good_until:
            one.density = _density(one, weights, now - one.since)
            one.good_until = now + (now - one.since) / 8
        if one.density < lowest:
            worst, lowest = slot, one.density
        if one.since < first:
            oldest, first = slot, one.since
    return oldest if oldest < 0 or watched[oldest].density <= doubt * lowest else worst


@compiled_brief
def _chance(watched: Any, slot: int, weights: Any, within: float) -> float:
    returns = 0.0
    for at in range(_bin(min(within, _EDGES[-1])) + 1):
        returns += _returns(watched[slot], weights, at)
    return -np.expm1(-returns)

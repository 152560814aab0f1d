"""What a scenario tried, and what it found."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile


@dataclass
class Report:
    tried: Counter = field(default_factory=Counter)
    measured: dict = field(default_factory=dict)
    found: list = field(default_factory=list)
    deadline: float = math.inf

    def rounds(self, count):
        """Their numbers, until the time is up."""
        return takewhile(lambda _: time.monotonic() < self.deadline, range(count))

    def expect(self, promise_holds, otherwise):
        if not promise_holds:
            self.found.append(otherwise)

    def expect_tried(self, *names):
        """A run that never reached a case proves nothing about it."""
        for name in names:
            self.expect(self.tried[name], f"the run had no {name}")

    def expect_no_traceback(self, daemon):
        _, traceback, rest = daemon.log.read_text().partition("Traceback")
        self.expect(not traceback, f"the daemon logged a traceback{rest[:2000]}")

    def lines(self):
        yield from (f"  {count:>15,}  {name}" for name, count in sorted(self.tried.items()))
        yield from (f"  {name}: {value}" for name, value in self.measured.items())
        for finding, count in Counter(self.found).most_common(30):
            yield f"  FOUND: {finding}" + (f" ({count} times)" if count > 1 else "")
        if not self.found:
            yield "  found nothing wrong"

"""Lengths of time, as people write them."""

import math

import pytimeparse2


def parse_seconds(value: object) -> float:
    if str(value).strip().lower() == "never":
        return math.inf
    seconds = value if type(value) in (int, float) else pytimeparse2.parse(str(value))
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(f'{value!r} is not a time above zero: write seconds, or "90s", "5m", "1h", "7d" or "never"')
    return float(seconds) if seconds < 1e12 else math.inf


def format_seconds(seconds: float) -> str:
    if seconds == math.inf:
        return "never"
    unit, length = next((unit for unit in (("h", 3600), ("m", 60)) if seconds % unit[1] == 0), ("s", 1))
    return f"{seconds / length:.12g}{unit}"

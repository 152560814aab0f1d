"""Makes bad input from good."""


def mutated(data, choose, pieces=(b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\x80" * 10)):
    """A few flips, cuts, repeats and insertions of `pieces`."""
    data = bytearray(data)
    for _ in range(choose.choice([1, 1, 2, 5])):
        start = choose.randint(0, min(len(data), choose.choice([32, len(data), len(data)])))
        end = min(len(data), start + choose.choice([0, 1, 1, 4, 16, len(data)]))
        part = data[start:end]
        flipped = bytes(byte ^ 1 << choose.randrange(8) for byte in part[:4]) + part[4:]
        data[start:end] = choose.choice([flipped, flipped, b"", part * 2, choose.choice(pieces)])
    return bytes(data)

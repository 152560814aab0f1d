"""Malformed disk records, config files and traces. Each must be read, or refused with one line that says why."""

import random
import re
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

from tests.stress.mutation import mutated
from tests.stress.prompts import Prompt
from tierstore import Namespace
from tierstore.cli import settings
from tierstore.keys import ITEM_BYTES
from tierstore.tiers import record

_CPU_SECONDS = 5  # Every input here is small, so one that takes longer has found a loop or a blow-up.
_IDENTITY = record.Identity(b"n" * 32, 7, b"k" * 32)
_GUARD = 256

_EXAMPLES = re.findall(
    r"```toml\n(.*?)```", Path(__file__).parents[2].joinpath("docs/configuration.md").read_text(), re.S
)
_NUMBERS = ["0", "-1", "1.5", "1e400", "nan", "-inf", "9" * 400, "9" * 5000, "0x" + "f" * 5000]
_OTHER_TYPES = ["true", "1979-05-27", "07:32:00", "[]", "[[]]", "[1, 'a']", "{}", "[{a = 1}]", "[" * 2000 + "]" * 2000]
_AMOUNTS = ["never", "1 hr.", "1e999", "1e999s", "9" * 400 + "GiB", "9" * 400 + "d", "1..2s", "1:2:3:4:5", ".", "١٢٣"]
_PLACES = ["~nobody-has-this-name/x", "unix:", "unix:\\u0000", "[::]:0", ":1", "/dev/null/x", "/" + "x/" * 3000]
_OTHER_TEXT = ["", " ", "\\u0000", "\\n", "x" * 5000, "1 " * 5000, " " * 20_000 + "x", "1" * 20_000 + "x!"]
_VALUES = [*_NUMBERS, *_OTHER_TYPES, *(f'"{text}"' for text in (*_AMOUNTS, *_PLACES, *_OTHER_TEXT))]


def _record(choose, _):
    """Most get a right checksum again, so that the decoder sees them. It must stay within the block."""
    dtype, size = choose.choice(list(ITEM_BYTES)), choose.choice([4, 400, 40_000, 600_000])
    block = Prompt(Namespace(model="m", dtype=dtype, block_bytes=size), [choose.randrange(8)]).block(0)
    good = record.pack(_IDENTITY, block, ITEM_BYTES[dtype], np.empty(record.bound(size), np.uint8))
    bad, sealed = np.frombuffer(mutated(good.tobytes(), choose), np.uint8).copy(), choose.random() < 0.8
    if sealed and len(bad) >= record.HEADER_BYTES:
        bad[16:24] = np.array([len(bad) - record.HEADER_BYTES], "<u8").view(np.uint8)
        bad[:8] = np.array([_IDENTITY.checksum(bad)], "<u8").view(np.uint8)
    out = np.full(size + 2 * _GUARD, 0xA5, np.uint8)
    try:
        record.unpack(_IDENTITY, bad, out[_GUARD:-_GUARD])
    finally:
        assert (out[:_GUARD] == 0xA5).all() and (out[-_GUARD:] == 0xA5).all(), "it wrote outside the block"
    assert sealed or np.array_equal(out[_GUARD:-_GUARD], block), "a changed record passed"


def _config(choose, directory):
    """The manual's examples, with other values for their keys, or with other bytes."""
    text = choose.choice(_EXAMPLES)
    if choose.random() < 0.7:
        value = choose.choice(list(re.finditer(r"(?m)(?<= = ).*$", text)))
        data = (text[: value.start()] + choose.choice(_VALUES) + text[value.end() :]).encode()
    else:
        data = mutated(text.encode(), choose, [b"\n", b"[", b"]", b"=", b'"', b".", b"\xff", b"\0", b'\n"a\\nb" = 1\n'])
    (file := directory / "t.toml").write_bytes(data)
    try:
        settings.check(file)
    except ValueError as error:
        assert str(file) in str(error), f"the message names no file: {error}"
        raise


_READERS = {"records": _record, "configs": _config}


def run(report, seed, rounds):
    warnings.simplefilter("error")  # A warning is a second line.
    with tempfile.TemporaryDirectory() as directory:
        for name, read in _READERS.items():
            for number in range(rounds):
                began = time.thread_time()
                try:
                    read(random.Random(f"{seed} {number}"), Path(directory))
                    report.tried[f"{name} read"] += 1
                except ValueError:
                    report.tried[f"{name} refused"] += 1
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    report.found.append(f"{name}: {error!r:.150} at {Path(place.filename).name}:{place.lineno}")
                report.expect(time.thread_time() - began < _CPU_SECONDS, f"{name}: input {number} was slow")
            report.expect_tried(f"{name} read", f"{name} refused")

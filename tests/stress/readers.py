"""Malformed disk records, config files and traces. Each must be read, or refused with one line that says why."""

import json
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
from tierstore.config import load_config, plain
from tierstore.keys import ITEM_BYTES
from tierstore.planning.cost import Hardware
from tierstore.planning.simulate import simulate
from tierstore.planning.traces import Trace, read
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

_TRACES = {
    ".jsonl": '{"timestamp":0,"input_length":1100,"hash_ids":[1,2,3],"block_size":512,"block_bytes":4096}\n'
    '{"timestamp":5000,"input_length":1600,"hash_ids":[1,2,4,5],"block_bytes":4096}\n',
    ".json": '{"block_size":64,"hash_id_scope":"local","requests":[{"t":0.5,"model":"m","in":130,"hash_ids":[1,2]},'
    '{"t":1,"type":"subagent","requests":[{"t":0,"in":64,"hash_ids":[1]}]}]}',
}
_JSON_VALUES = [*_NUMBERS, *_OTHER_TYPES, "null", "NaN", "1", "1e-300", "1e11", "-1e308", "1e308", '"1"', '"\\ud800"']
_JSON_VALUES += [str((1 << bits) + step) for bits in (20, 30, 32, 40, 63, 64) for step in (-1, 0)]
_SIMULATED = load_config({"hbm": {"capacity": "1GiB"}, "dram": {"capacity": "4GiB"}, "disk": {"capacity": "64GiB"}})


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
        json.dumps(plain(load_config(file)), allow_nan=False)
    except ValueError as error:
        assert str(file) in str(error), f"the message names no file: {error}"
        raise


def _trace(choose, directory):
    """Either format, with other values or other bytes. What is read must also replay."""
    suffix, text = choose.choice(list(_TRACES.items()))
    if choose.random() < 0.7:
        value = choose.choice(list(re.finditer(r'(?<=:)(\[[\d,]*]|"\w*"|[\d.]+)|\d+', text)))
        data = (text[: value.start()] + choose.choice(_JSON_VALUES) + text[value.end() :]).encode()
    else:
        data = mutated(text.encode(), choose, [b"\n", b"[", b"]", b"{", b"}", b",", b'"', b"\xff", b"\0"])
    (file := directory / f"t{suffix}").write_bytes(data)
    trace = Trace(read([file]), choose.choice([None, 1, 128 << 10]))
    try:
        json.dumps(simulate(trace, _SIMULATED, Hardware(1e4, 1 << 40, 1 << 34, 1 << 31, 1.4)), allow_nan=False)
    except ValueError as error:
        raise AssertionError(f"a trace was read, but its replay failed: {error}") from None


_READERS = {"records": _record, "configs": _config, "traces": _trace}


def run(report, seed, rounds):
    warnings.simplefilter("error")  # A warning is a second line.
    with tempfile.TemporaryDirectory() as directory:
        for name, attempt in _READERS.items():
            for number in report.rounds(rounds):
                began = time.thread_time()
                try:
                    attempt(random.Random(f"{seed} {number}"), Path(directory))
                    report.tried[f"{name} read"] += 1
                except ValueError:
                    report.tried[f"{name} refused"] += 1
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    report.found.append(f"{name}: {error!r:.150} at {Path(place.filename).name}:{place.lineno}")
                slow = time.thread_time() - began > _CPU_SECONDS and report.tried[f"{name} read"] > 1  # Not compiling
                report.expect(not slow, f"{name}: input {number} was slow")
            report.expect_tried(f"{name} read", f"{name} refused")

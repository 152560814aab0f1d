import math
import re
from pathlib import Path

import pytest

from tierstore.address import Address, runtime_directory
from tierstore.config import load_config
from tierstore.errors import Unavailable


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "t.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "t.toml")

    return read_text


def test_the_example_in_the_docs_is_valid(read):
    example = re.search(
        r"```toml\n(.*?)```", Path(__file__).parents[1].joinpath("docs/configuration.md").read_text(), re.S
    )
    config = read(example[1])
    assert (config.hbm.capacity, config.hbm.ttl, config.disk.capacity) == (3 << 30, 300, 500 << 30)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("300", 300),
        ('"300"', 300),
        ("0.5", 0.5),
        ('"90s"', 90),
        ('"1 hour"', 3600),
        ('"1h30m"', 5400),
        ('"7d"', 604800),
        ('"Never"', math.inf),
    ],
)
def test_times_as_people_write_them(read, text, seconds):
    assert read(f"[dram]\nttl = {text}").dram.ttl == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ('"32GiB"', 32 << 30), ('"1.5 gib"', 3 << 29), ('"2GB"', 2 * 10**9)]
)
def test_sizes_as_people_write_them(read, text, size):
    assert read(f"[dram]\ncapacity = {text}").dram.capacity == size


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read('[dram]\r\nttl = "5m"\r\n', "utf-8-sig").dram.ttl == 300


def test_a_relative_disk_path_is_beside_the_file(read, tmp_path):
    assert read('[disk]\npath = "kv"').disk.path == tmp_path / "kv"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[dram]\ncapacty = "1GiB"', 'dram.capacty: unknown key: did you mean "capacity"'),
        ("[dramm]", 'unknown section: did you mean "dram"'),
        ('ttl = "1h"', "must come under one of"),
        ("dram = 3", "must be a section"),
        ('[dram]\npolicy = "LRU2"', 'dram.policy: .*did you mean "lru"'),
        ('[dram]\ncapacity = "1,024MiB"', "dram.capacity: '1,024MiB' is not a size"),
        ("[dram]\ncapacity = -1", "not a size"),
        ("[dram]\ncapacity = true", "not a size"),
        ("[dram]\ncapacity = 0", "cannot be turned off"),
        ("[disk]\ncapacity = 500", "too small"),
        ('[disk]\nttl = "soon"', "disk.ttl: 'soon' is not a time"),
        ("[disk]\nttl = 0", "not a time above zero"),
        ("[disk]\nttl = nan", "not a time above zero"),
        ('[disk]\nttl = "-5m"', "not a time above zero"),
        ("[disk]\nttl = true", "not a time"),
        ("[hbm]\ngranularity = 100", "multiple of 64"),
        ('[server]\nlisten = "localhost"', "server.listen: address 'localhost' is neither"),
        ('[server]\nlisten = "localhost:70000"', "up to 65535"),
        (f'[server]\nlisten = "unix:/{"x" * 200}"', "longer than the limit"),
        ('[server]\ntoken = "my secret"', "printable ASCII"),
        ("[dram]\nttl = 1h", "not valid TOML.*line 2"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(read, text, message):
    with pytest.raises(ValueError, match=message) as error:
        read(text)
    assert "\n" not in str(error.value)
    assert "my secret" not in str(error.value)


def test_utf16_is_refused_by_name(read):
    with pytest.raises(ValueError, match="not UTF-8"):
        read("[dram]", "utf-16")


def test_the_default_address_is_private_or_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    assert runtime_directory().stat().st_mode & 0o777 == 0o700
    runtime_directory().chmod(0o777)
    with pytest.raises(Unavailable, match="private"):
        runtime_directory()
    monkeypatch.setenv("TIERSTORE_ADDRESS", "[::1]:7311")
    assert load_config().server.listen == [Address(host="[::1]", port=7311)]


def test_variables_override_the_file_and_a_bad_one_is_named():
    variables = {
        "TIERSTORE_PROFILE": "openai",
        "TIERSTORE_DRAM_TTL": "90",
        "TIERSTORE_DISK_GRANULARITY": "128",
        "TIERSTORE_SERVER_TRUSTED_USERS": "7,8",
        "TIERSTORE_SERVICE_HOST": "set by Kubernetes",
    }
    config = load_config({"dram": {"ttl": 5, "policy": "lfu"}, "prices": {"read": 0.3}}, variables)
    assert (config.dram.ttl, config.dram.policy, config.disk.granularity) == (90, "lfu", 128)
    assert (config.server.trusted_users, config.control.step, config.prices.read) == ([7, 8], 128, 0.3)
    with pytest.raises(ValueError, match=r'^TIERSTORE_DRAM_TLL: dram.tll: .* "ttl"'):
        load_config(None, {"TIERSTORE_DRAM_TLL": "1h"})
    with pytest.raises(ValueError, match='did you mean "anthropic"'):
        load_config({"profile": "Antropic"})

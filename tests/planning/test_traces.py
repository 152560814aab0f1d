"""Reading traces."""

import json

import pytest

from tierstore.planning.traces import Trace, read

LINES = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]},
    {"timestamp": 7500, "input_length": 1536, "output_length": 9, "hash_ids": [0, 1, 2**64 - 1]},
]
CLEAN = "".join(json.dumps(line) + "\n" for line in LINES)
CONVERSATION = {
    "block_size": 64,
    "requests": [{"t": 0, "in": 130, "hash_ids": [1, 2]}, {"t": 9.5, "in": 200, "hash_ids": [1, 2, 3]}],
}


def load(tmp_path, **files):
    for name, content in files.items():
        (tmp_path / name.replace("_", ".")).write_bytes(content if isinstance(content, bytes) else content.encode())
    trace = Trace(read([tmp_path / name.replace("_", ".") for name in files]), 1024)
    return [(each.seconds, each.tokens, each.block_bytes, each.blocks.tolist()) for each in trace.requests]


def test_mooncake_lines_give_whole_blocks_of_512_tokens(tmp_path):
    first, second = load(tmp_path, a_jsonl=CLEAN)
    assert (first[:3], second[:3]) == ((0, 1100, 512 << 10), (2.5, 1536, 512 << 10))
    assert len(set(second[3])) == 3 and first[3] == second[3][:2]


@pytest.mark.parametrize("name", ["a_jsonl", "a_json", "a_txt"])
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \t\n"),
        CLEAN.strip(),
        "".join("\ufeff" + line for line in reversed(CLEAN.splitlines(True))),
    ],
)
def test_file_as_people_save_it_reads_the_same(tmp_path, name, text):
    assert load(tmp_path, **{name: text}) == load(tmp_path, clean_jsonl=CLEAN)


def test_an_id_is_the_same_block_only_after_the_same_prefix(tmp_path):
    lines = ({"timestamp": 0, "input_length": 1536, "hash_ids": ids} for ids in ([1, 2, 2], [2, 1, 2], [3, 2, 2]))
    requests = load(tmp_path, a_jsonl="\n".join(map(json.dumps, lines)))
    assert len({block for request in requests for block in request[3]}) == 9


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"timestamp": 1, "input_le', "invalid JSON"),
        ("[1, 2]", "object"),
        ('{"timestamp": 1, "hash_ids": []}', "input_length: field required"),
        ('{"timestamp": NaN, "input_length": 1, "hash_ids": []}', "timestamp: .*finite"),
        ('{"timestamp": 1, "input_length": -1, "hash_ids": []}', "input_length: .*greater"),
        ('{"timestamp": 1, "input_length": 600, "hash_ids": [1, "x"]}', "hash_ids: .*integer"),
        ('{"timestamp": 1, "input_length": 192, "hash_ids": [1, 2, 3]}', "give --block-size"),
        ("[" * 100_000, "invalid JSON"),
    ],
    ids=range(8),
)
def test_bad_line_is_named_by_its_number(tmp_path, line, reason):
    with pytest.raises(ValueError, match=rf"a\.jsonl: line 4: .*{reason}"):
        load(tmp_path, a_jsonl=CLEAN + "\r\n" + line)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"a_jsonl": "\n"}, "no requests"),
        ({"a_jsonl": CLEAN.encode("utf-16")}, "not UTF-8"),
        ({"a_jsonl": CLEAN.replace("7500", "1e18")}, "milliseconds"),
        ({"a_json": '{\n"requests": [\n}'}, "line 3"),
        ({"a_json": '{"requests": [{"t": 0, "in": 1, "hash_ids": []}, {"t": 1}]}'}, "request 2: in: field required"),
    ],
)
def test_bad_file_is_refused_with_the_cause(tmp_path, files, reason):
    with pytest.raises(ValueError, match=reason):
        load(tmp_path, **files)


def test_conversations_are_merged_in_time_and_share_no_ids(tmp_path):
    pretty = "\ufeff" + json.dumps(CONVERSATION, indent=1).replace("\n", "\r\n")
    requests = load(tmp_path, a_json=json.dumps(CONVERSATION), b_json=pretty)
    assert [request[:3] for request in requests] == [(0, 130, 64 << 10)] * 2 + [(9.5, 200, 64 << 10)] * 2
    assert len({block for request in requests for block in request[3]}) == 6
    assert len(list(read([tmp_path]))) == 4


@pytest.mark.parametrize("time", [2, 22])
def test_sub_agents_requests_are_read_whichever_way_they_are_timed(tmp_path, time):
    agent = {"t": 20, "type": "subagent", "requests": [{"t": time, "in": 64, "hash_ids": [7]}]}
    text = json.dumps(CONVERSATION | {"requests": [*CONVERSATION["requests"], agent]})
    assert [request[0] for request in load(tmp_path, a_json=text)] == [0, 9.5, 22]

import torch

from tests.gpu import rows


def test_gpu_rows_run_on_a_cpu_as_far_as_they_need_no_hbm():
    """A GPU is at hand too seldom to spend it on a broken script. The rows check their own bytes and tiers."""
    tiny = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64}
    measured = list(rows.measure(tiny | {"intermediate_size": 64, "vocab_size": 100}, [128, 256], torch.device("cpu")))
    paths = ["pages to DRAM", "DRAM to pages", *["first token from dram", "first token from disk"] * 2]
    assert [row["path"].partition(",")[0] for row in measured] == paths

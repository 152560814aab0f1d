"""`tierstore demo`: a real model's time to first token, cold and from each tier."""

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tierstore.cli import measuring
from tierstore.cli.scratch import ScratchDaemon
from tierstore.cli.terminal import print_table, progress
from tierstore.client.client import connect
from tierstore.keys import SPAN_TOKENS

_NEW_TOKENS = 24
_REPEATS = 3
_GOODS = ("copper wire", "green tea", "oak planks", "sea salt", "wool blankets", "glass jars", "olive oil")


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _timed(generate: Callable[..., Any], ids: torch.Tensor) -> tuple[float, list[int]]:
    """Seconds to the first token, and the reply."""
    watch = _Stopwatch()
    output = generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False, streamer=watch
    )
    return watch.times[2] - watch.times[0], output[0, ids.shape[1] :].tolist()


def _prompt(tokenizer: Any, tokens: int) -> torch.Tensor:
    lines = [f"Crate {i + 1} holds {17 + i * 37 % 80} kg of {_GOODS[i % len(_GOODS)]}.\n" for i in range(tokens // 4)]
    text = "Here is a warehouse's stock list.\n" + "".join(lines)
    text = tokenizer.decode(tokenizer(text, verbose=False, add_special_tokens=False).input_ids[: tokens - 40])
    text = text.rpartition("\n")[0] + "\n\nWhat does crate 1 hold?"
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
    return tokenizer(text, verbose=False, return_tensors="pt").input_ids


def run(name: str, tokens: int, device_name: str | None, directory: Path | None) -> dict[str, Any]:
    if not find_spec("transformers"):
        raise ImportError("the demo needs transformers: pip install transformers")
    import transformers

    from tierstore.engines.transformers import PrefixCache

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = measuring.choose_device(device_name)
    tiers = ["hbm"] * (device.type == "cuda") + ["dram", "disk", "disk, after a restart"]
    with progress() as bar:
        task = bar.add_task(f"loading {name}", total=len(tiers) + 2)
        bar.refresh()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # In 16 bits a prompt computed in two parts differs from the whole in its last bits, and then so may the text.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.to(device)
        ids = _prompt(tokenizer, min(tokens, model.config.max_position_embeddings - _NEW_TOKENS)).to(device)
        with ScratchDaemon({"dram": {"capacity": "1GiB"}}, directory) as daemon, connect(daemon.address) as client:
            cached = PrefixCache(model, client)
            _timed(model.generate, ids[:, :64])  # So that the cold run does not pay for the model's own warm-up
            measuring.settle(daemon)
            bar.update(task, advance=1, description="cold", refresh=True)
            cold, reply = _timed(model.generate, ids)
            cached.generate(ids, max_new_tokens=_NEW_TOKENS, do_sample=False)
            client.flush()

            def only_from(tier: str) -> None:
                if tier == "hbm":
                    cached.cache.load(ids[0], device=device)
                    whole = ids.shape[1] // SPAN_TOKENS * SPAN_TOKENS
                    measuring.wait_until(lambda: cached.cache.lookup(ids[0]).tiers["hbm"] >= whole, "promotion to HBM")
                elif "restart" in tier:
                    daemon.restart()
                    cached.cache.load(ids[0, :0], device=device)  # Reconnects
                measuring.settle(daemon)
                if tier != "hbm":
                    cached.cache.evict(ids[0], "hbm" if tier == "dram" else "dram")
                if tier.startswith("disk"):
                    measuring.chill(daemon, client)

            runs = [{"from": "cold", "first_token_ms": cold * 1e3, "speed_up": 1.0, "same_output": True, "tiers": {}}]
            for tier in tiers:
                bar.update(task, advance=1, description=tier, refresh=True)
                results = []
                for _ in range(_REPEATS):
                    only_from(tier)
                    results.append(_timed(cached.generate, ids))
                seconds = statistics.median(first for first, _ in results)
                same = all(output == reply for _, output in results)
                row = {"from": tier, "first_token_ms": seconds * 1e3, "speed_up": cold / seconds, "same_output": same}
                runs.append(row | {"tiers": cached.hit.tiers})
            return {
                "model": name,
                "device": measuring.device_name(device),
                "dtype": "float32",
                "transport": client.transport,
                "prompt_tokens": ids.shape[1],
                "reply": tokenizer.decode(reply, skip_special_tokens=True),
                "runs": runs,
            }


def show(result: dict[str, Any]) -> None:
    print(f"{result['model']} in {result['dtype']} on {result['device']}")
    print(f"A prompt of {result['prompt_tokens']:,} tokens, through a daemon, by {result['transport']}\n")
    rows = [
        (
            run["from"],
            " + ".join(f"{count:,} {tier}" for tier, count in run["tiers"].items() if count) or "none",
            f"{run['first_token_ms']:,.0f} ms",
            f"{run['speed_up']:.1f}×",
            "" if run["from"] == "cold" else "equal" if run["same_output"] else "DIFFERENT",
        )
        for run in result["runs"]
    ]
    print_table(["KV from", "tokens restored", "first token", "speed-up", "output"], rows, left=2)
    print(f"\nReply: {result['reply']!r}")
    print(f"Cached rows are medians of {_REPEATS}. Disk reads start outside the page cache.")
    if result["device"].startswith("CPU"):
        print("These are CPU figures, with no HBM tier. Prefill on a CPU is slow, which flatters any cache.")

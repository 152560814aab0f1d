"""`vllm serve` with and without tierstore: python -m bench.vllm_serving {restart,reuse,never-hit}

It runs on the CPU, whose slow prefill flatters any cache. Both servers stay up and take turns at the same requests,
first one and then the other, so that a change in the machine's speed falls on both.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import mean, median, quantiles, stdev
from time import perf_counter, sleep

import tierstore
from tests.engines.vllm.server import MODEL, Answer, Server, connector
from tierstore import host
from tierstore.cli.measuring import chill
from tierstore.cli.scratch import ScratchDaemon
from tierstore.cli.terminal import print_table

STORE = {"hbm": {"capacity": 0}, "dram": {"capacity": "1GiB"}, "disk": {"capacity": "8GiB"}}
ENGINE_TOKENS = 4096  # The engine's own cache
FLAGS = ("--dtype", "bfloat16", "--max-model-len", 2560, "--num-gpu-blocks-override", ENGINE_TOKENS // 64 + 1)
USERS = 2  # Requests under way at once
# By the luck of its heap, an engine may otherwise fault its activations in at every step, and prefill 15% slower.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

rng = random.Random(0)


def text(tokens: int) -> list[int]:
    return [rng.randrange(100, 30000) for _ in range(tokens)]


@dataclass
class Side:
    """One server's share of a workload."""

    server: Server
    settle: Callable[[], object]  # Waits for work left in the background, which would fall on the other's turn
    serving: list[float] = field(default_factory=list)  # For each turn, the seconds until its last reply
    seconds: list[float] = field(default_factory=list)  # The same, and then to settle
    answers: list[Answer] = field(default_factory=list)
    prompt_tokens: int = 0

    def run(self, prompts: list[list[int]], reply: int, apart: float = 0) -> list[Answer]:
        """Requests are sent at least `apart` seconds after each other."""
        began = perf_counter()
        with ThreadPoolExecutor(USERS) as users:
            sent = []
            for prompt in prompts:
                sleep(apart if sent else 0)
                sent.append(users.submit(self.server.complete, prompt, reply, stream=True))
            answers = [request.result() for request in sent]
        self.serving.append(perf_counter() - began)
        self.settle()
        self.seconds.append(perf_counter() - began)
        self.answers += answers
        self.prompt_tokens += sum(map(len, prompts))
        return answers

    def row(self) -> list[str]:
        waits = [1000 * answer.first_token_seconds for answer in self.answers]
        return [
            f"{sum(answer.cached for answer in self.answers) / self.prompt_tokens:.0%}",
            *(f"{wait:,.0f}" for wait in (mean(waits), median(waits), quantiles(waits, n=10)[-1])),
            f"{sum(len(answer.tokens) for answer in self.answers) / sum(self.seconds):.1f}",
        ]


@contextmanager
def servers(daemon: ScratchDaemon, **environment: str) -> Iterator[Callable[[], list[Side]]]:
    with ExitStack() as stack:
        client = stack.enter_context(tierstore.connect(daemon.address))
        transfers = None, connector(daemon.address)
        plain, attached = (stack.push(Server(transfer, *FLAGS, **environment)) for transfer in transfers)

        def fresh() -> list[Side]:
            for server in (plain, attached):
                server.forget()
            return [Side(plain, lambda: None), Side(attached, client.flush)]

        for server in (plain, attached):
            server.wait()
        for side in fresh():
            side.run([text(512) for _ in range(USERS)], 16)
        yield fresh


def in_turns(sides: list[Side], turn: int) -> list[Side]:
    return sides[::-1] if turn % 2 else sides


def report(workloads: dict[str, list[Side]]) -> None:
    print_table(
        ["CPU figures", "tierstore", "cached", "first token, mean ms", "median", "p90", "output tokens/s"],
        [
            [name, attached, *side.row()]
            for name, sides in workloads.items()
            for attached, side in zip(("without", "with"), sides, strict=True)
        ],
        left=2,
    )


def reuse(daemon: ScratchDaemon, rounds: int = 5) -> None:
    """8 chats of 5 turns, and 5 questions on each of 6 documents. Cold first requests are counted."""
    with servers(daemon) as fresh:
        chats, openings = fresh(), [text(512) for _ in range(8)]
        histories = {id(side): openings for side in chats}
        for turn in range(rounds):
            messages = [text(96) for _ in openings]
            for side in in_turns(chats, turn):
                prompts = [past + message for past, message in zip(histories[id(side)], messages, strict=True)]
                answers = side.run(prompts, 32)
                histories[id(side)] = [past + answer.tokens for past, answer in zip(prompts, answers, strict=True)]

        readers, documents = fresh(), [text(1920) for _ in range(6)]
        for turn in range(rounds):
            prompts = [document + text(32) for document in documents]
            for side in in_turns(readers, turn):
                side.run(prompts, 16)
    report({"chats": chats, "documents": readers})


def never_hit(daemon: ScratchDaemon, starts: int = 6, turns: int = 20) -> None:
    """Long prompts and short replies, which is the most to store for each second of the engine's work.

    One process can be faster than its twin for minutes, so the error is taken across fresh pairs of servers. Requests
    are a little apart, so that both servers take the same steps.
    """
    extra: dict[str, list[float]] = defaultdict(list)
    for start in range(starts):
        with servers(daemon, **STEADY_MALLOC) as fresh, tierstore.connect(daemon.address) as client:
            plain, attached = sides = fresh()
            before = client.stats()["tiers"]["disk"]["tokens"]
            for turn in range(turns):
                prompts = [text(1024) for _ in range(USERS)]
                for side in in_turns(sides, turn):
                    side.run(prompts, 16, apart=0.1)
            stored = client.stats()["tiers"]["disk"]["tokens"] - before
            assert stored >= attached.prompt_tokens, "some KV did not reach the disk, which would hide its cost"
        report({f"never hits, start {start + 1}": sides})
        waits = [sum(answer.first_token_seconds for answer in side.answers) for side in sides]
        extra["the first token"].append(waits[1] / waits[0] - 1)
        extra["the last reply"].append(sum(attached.serving) / sum(plain.serving) - 1)
        extra["all of the KV is on disk"].append(sum(attached.seconds) / sum(plain.seconds) - 1)
    print(f"Extra time over {starts} starts of {turns} pairs of turns, with two standard errors:")
    for until, shares in extra.items():
        each = " ".join(f"{100 * share:+.1f}" for share in shares)
        print(f"{mean(shares):+.1%} ± {200 * stdev(shares) / starts**0.5:.1f} until {until} ({each})")


def restart(daemon: ScratchDaemon, rounds: int = 5) -> None:
    """2,000-token prompts, read from the device after both the engine and the daemon have restarted."""
    prompts, cold, own = [text(2000) for _ in range(rounds)], [], []

    def warm_up(server: Server) -> None:
        for _ in range(2):
            server.complete(text(200))

    with Server(connector(daemon.address), *FLAGS) as server:
        warm_up(server)
        for prompt in prompts:
            cold.append(server.complete(prompt, stream=True))
            own.append(server.complete(prompt, stream=True))
        server.forget()
    daemon.restart()
    hits = []
    with Server(connector(daemon.address), *FLAGS) as server, tierstore.connect(daemon.address) as client:
        warm_up(server)
        for prompt in prompts:
            chill(daemon, client)
            hits.append(server.complete(prompt, stream=True))
    assert hits == own, "a hit differs from the engine's own"
    rows = {"cold": cold, "the engine's own hit": own, "hit from disk": hits}
    waits = {name: [1000 * answer.first_token_seconds for answer in answers] for name, answers in rows.items()}
    print_table(
        ["CPU figures", "first token, median ms", "slowest", "times sooner"],
        [
            [name, f"{median(some):,.0f}", f"{max(some):,.0f}", f"{median(waits['cold']) / median(some):.1f}"]
            for name, some in waits.items()
        ],
    )
    print(f"Each hit had {hits[0].cached:,} cached tokens, and the logprobs of the engine's own.")


def main() -> None:
    workloads = {"restart": restart, "reuse": reuse, "never-hit": never_hit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    workload = workloads[parser.parse_args().workload]
    print(f"{MODEL} in bfloat16, on {host.cpu_name()} with {host.cores()} cores and no GPU", flush=True)
    with ScratchDaemon(STORE) as daemon:
        workload(daemon)


if __name__ == "__main__":
    main()

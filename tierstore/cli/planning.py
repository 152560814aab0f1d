"""`tierstore record`, `simulate` and `tune`."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tierstore.cli.options import ConfigFile, Json, Target, read_config, report, with_daemon

if TYPE_CHECKING:
    from tierstore.planning.cost import Hardware
    from tierstore.planning.traces import Trace

app = typer.Typer(rich_markup_mode=None)

SAMPLE = Path("sample")


def _above_zero(value: float | None) -> float | None:
    if value is not None and not 1e-9 < value < 1e15:
        raise typer.BadParameter("it must be a number above zero.")
    return value


def _number(text: str) -> Any:
    return typer.Option(callback=_above_zero, metavar="NUMBER", help=text)


def _size(text: str) -> Any:
    return typer.Option(metavar="SIZE", help=text)


Traces = Annotated[
    list[Path],
    typer.Argument(metavar="TRACE...", help='JSONL, conversations in .json, folders of either, or the word "sample".'),
]
TokenBytes = Annotated[str | None, _size('The KV of one token, as in "128KiB". A recording has its own.')]
Model = Annotated[str | None, typer.Option(help="In place of the bytes: llama-8b, llama-70b, deepseek-v3 and others.")]
BlockSize = Annotated[int, typer.Option(min=1, max=1 << 30, help="Tokens to an id, in JSONL that does not say.")]
Prefill = Annotated[float, _number("Tokens a second, for the time to first token.")]
DramSpeed = Annotated[str, _size("Bytes a second from DRAM to the GPU, likewise.")]
DiskSpeed = Annotated[str, _size("Bytes of KV a second from the disk, likewise.")]
Compression = Annotated[float, _number("The disk's ratio, as `tierstore stats` shows it.")]

_PREFILL, _HBM_SPEED, _DRAM_SPEED, _DISK_SPEED = 10_000, 1000 << 30, "24GiB", "2GiB"


@app.command()
@with_daemon
def record(
    daemon: Target,
    file: Annotated[Path, typer.Argument(help="The trace to write. It must not exist.")],
    duration: Annotated[str, typer.Option(metavar="TIME", help='As in "30m". By default until Ctrl-C.')] = "never",
) -> None:
    """Save a running daemon's requests as a trace: times, lengths and salted hashes, never tokens."""
    from tierstore.planning.traces import line_of
    from tierstore.times import parse_seconds

    end, count, lost = time.monotonic() + parse_seconds(duration), 0, 0

    def stop(*_: object) -> None:
        nonlocal end
        end = -math.inf

    with daemon.connect() as client:
        next(replies := client.record())
        with suppress(FileExistsError), file.open("x", encoding="utf-8") as trace:
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, stop)
            print(f"Recording to {file}. Ctrl-C ends it.", file=sys.stderr)
            try:
                ending = False
                for reply in replies:
                    trace.writelines(map(line_of, reply["requests"]))
                    trace.flush()
                    count, lost = count + len(reply["requests"]), lost + reply["lost"]
                    if ending:  # One more reply has what came during the last.
                        return
                    ending = time.monotonic() >= end
            finally:
                print(f"{count:,} requests recorded" + (f"; {lost:,} came too fast and are missing" if lost else ""))
    raise ValueError(f"{file} exists: give a new name, because two recordings' hashes may not match")


@app.command()
def simulate(
    traces: Traces,
    config: ConfigFile = None,
    bytes_per_token: TokenBytes = None,
    model: Model = None,
    profiles: Annotated[
        bool, typer.Option("--profiles", help="Also compare the hosted APIs' terms and prices.")
    ] = False,
    block_size: BlockSize = 512,
    prefill: Prefill = _PREFILL,
    dram_speed: DramSpeed = _DRAM_SPEED,
    disk_speed: DiskSpeed = _DISK_SPEED,
    compression: Compression = 1,
    as_json: Json = False,
) -> None:
    """Replay a trace through a config's tiers, whether or not this host has them, beside the offline optimum."""
    settings, hardware = read_config(config), _hardware(prefill, dram_speed, disk_speed, compression)
    trace = _read(traces, bytes_per_token, model, block_size)
    from tierstore.config import profiles as known
    from tierstore.planning.simulate import compare_profiles, simulate

    result = simulate(trace, settings, hardware)
    if profiles:
        with _bar(len(known())) as advance:
            result["profiles"] = compare_profiles(trace, settings, hardware, advance)
    report(result, as_json, _show_simulation)


@app.command()
def tune(
    traces: Traces,
    config: ConfigFile = None,
    bytes_per_token: TokenBytes = None,
    model: Model = None,
    memory: Annotated[str | None, _size("The most DRAM. By default the config's.")] = None,
    disk: Annotated[str | None, _size("The most disk; 0 for none. By default the config's.")] = None,
    cost: Annotated[float | None, _number("The most to spend on DRAM and disk in a month.")] = None,
    dram_price: Annotated[float, _number("For a GiB for a month.")] = 3.0,
    disk_price: Annotated[float, _number("For a GiB for a month.")] = 0.1,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The config.")] = Path("tuned.toml"),
    html: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="The HTML report. By default beside the config.")
    ] = None,
    block_size: BlockSize = 512,
    prefill: Prefill = _PREFILL,
    dram_speed: DramSpeed = _DRAM_SPEED,
    disk_speed: DiskSpeed = _DISK_SPEED,
    compression: Compression = 1,
    as_json: Json = False,
) -> None:
    """Search ttls, capacities and policies within a budget, and write a config and a report."""
    from tierstore.config.values import MIN_DISK_BYTES

    given, hardware = read_config(config), _hardware(prefill, dram_speed, disk_speed, compression)
    most_memory = None if memory is None else _bytes("--memory", memory)
    most_disk = None if disk is None else _bytes("--disk", disk, least=0)
    if most_disk and most_disk < MIN_DISK_BYTES:
        raise ValueError("--disk must be at least 1MiB, or 0 for none")
    html = html or output.with_suffix(".html")
    for path in (output, html):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it must name a file in a folder that exists")
    inputs = {path.resolve() for path in traces}
    if {output.resolve(), html.resolve()} & inputs or html.resolve() in (output.resolve(), config and config.resolve()):
        raise ValueError("the trace, the config and the report must be different files")
    trace = _read(traces, bytes_per_token, model, block_size)
    from tierstore.planning.cost import Rent
    from tierstore.planning.report import page
    from tierstore.planning.settings import write_config
    from tierstore.planning.tune import Budget, Tuner

    budget = Budget(most_memory, most_disk, cost, Rent(dram_price, disk_price))
    with _bar(budget.replays(given)) as advance:
        result = Tuner(trace, given, budget, hardware, advance).run()
    write_config(result["settings"], config and config.expanduser(), output)
    html.write_text(page(result, ", ".join(path.name for path in traces)), encoding="utf-8", errors="replace")
    report(result | {"config": str(output), "report": str(html)}, as_json, _show_tuning)


def _bytes(option: str, text: str, least: int = 1) -> int:
    from tierstore.config import parse_size

    try:
        size = parse_size(text)
    except ValueError as error:
        raise ValueError(f"{option}: {error}") from None
    if size < least:
        raise ValueError(f"{option} must be above zero")
    return size


def _hardware(prefill: float, dram_speed: str, disk_speed: str, compression: float) -> "Hardware":
    from tierstore.planning.cost import Hardware

    if not 1 <= compression <= 1000:
        raise ValueError("--compression must be from 1 to 1,000")
    speeds = _bytes("--dram-speed", dram_speed), _bytes("--disk-speed", disk_speed)
    return Hardware(prefill, _HBM_SPEED, *speeds, compression)


def _read(paths: list[Path], bytes_per_token: str | None, model: str | None, block_size: int) -> "Trace":
    from tierstore.planning import sample, traces
    from tierstore.shapes import token_bytes

    if model is not None and bytes_per_token is not None:
        raise ValueError("give --model or --bytes-per-token, not both")
    size = None if bytes_per_token is None else _bytes("--bytes-per-token", bytes_per_token)
    size = size if model is None else token_bytes(model)
    made_up = paths == [SAMPLE] and not SAMPLE.exists()
    return traces.Trace(sample.sample() if made_up else traces.read([p.expanduser() for p in paths], block_size), size)


@contextmanager
def _bar(replays: int) -> Iterator[Callable[[str], None]]:
    from tierstore.cli.terminal import progress

    with progress() as bar:
        task = bar.add_task("replays", total=replays)
        bar.refresh()
        yield lambda stage: bar.update(task, advance=1, description=f"replays: {stage}", refresh=True)


def _show_simulation(result: dict[str, Any]) -> None:
    from tierstore.cli.terminal import format_duration, print_table
    from tierstore.config import format_size

    print(
        f"{result['requests']:,} requests over {format_duration(result['seconds'])}: "
        f"{result['prompt_tokens']:,} prompt tokens, {format_size(result['distinct_bytes'])} of distinct KV\n"
    )
    rows = [
        (name, tier["policy"], format_size(tier["capacity_bytes"]), f"{tier['hit_rate']:.1%}", f"{tier['share']:.1%}")
        for name, tier in result["tiers"].items()
    ]
    print_table(["tier", "policy", "capacity", "hit rate", "share of hits"], rows, left=2)
    print(
        f"\nhit rate: {result['hit_rate']:.1%}; the optimum for this room is {result['optimum_hit_rate']:.1%}, "
        f"and for unlimited room {result['unlimited_hit_rate']:.1%}"
    )
    if "disk" in result["tiers"]:
        daily = result["disk_written_bytes_per_day"]
        print(
            f"disk writes: {format_size(result['disk_written_bytes'])}"
            + (f", or {format_size(daily)} a day" if daily else "")
        )
    ms = {name: f"{seconds * 1e3:,.0f} ms" for name, seconds in result["ttft_seconds"].items()}
    print(
        f"first token, estimated at {result['assumed']['prefill_tokens_per_second']:,.0f} tokens/s: mean {ms['mean']} "
        f"({ms['mean_without_cache']} with no cache), median {ms['p50']}, p99 {ms['p99']}"
    )
    if "profiles" in result:
        print()
        table = [
            (
                name,
                f"{each['prices']['model']}, {each['prices']['date']}",
                f"{each['hit_rate']:.1%}",
                f"{each['cost']:,.2f}",
                f"{each['cost_without_cache']:,.2f}",
                f"{1 - each['cost'] / each['cost_without_cache']:.1%}" if each["cost_without_cache"] else "",
            )
            for name, each in result["profiles"].items()
        ]
        print_table(["profile", "prices of", "hit rate", "cost", "with no cache", "saved"], table, left=2)


def _show_tuning(result: dict[str, Any]) -> None:
    from tierstore.cli.terminal import print_table, printable
    from tierstore.planning.report import check_table, settings_table

    print_table(*settings_table(result), left=4)
    print(f"\nOn the last {result['requests'] - result['searched']['requests']:,} requests, which were not searched:\n")
    print_table(*check_table(result))
    print("", *result["notes"], printable(f"Wrote {result['config']} and {result['report']}."), sep="\n")

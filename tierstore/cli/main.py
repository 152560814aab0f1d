"""The commands. Each imports what it needs when it runs, so that the light ones start quickly."""

import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from tierstore.cli import check as check_command
from tierstore.cli import planning, steering
from tierstore.cli.options import ConfigFile, Json, Target, read_config, report, with_daemon

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False)
config_app = typer.Typer(rich_markup_mode=None)
app.add_typer(config_app, name="config", help="Check a config file, or show the settings in force.")

app.add_typer(steering.app)
app.add_typer(planning.app)
app.add_typer(check_command.app)

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Directory = Annotated[
    Path | None, typer.Option("--dir", help="Where to put the temporary disk tier. By default the user's cache.")
]


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """A KV cache for LLM prompts, in GPU memory, host RAM and on disk."""
    if show or not context.invoked_subcommand:
        print(f"tierstore {version('tierstore')}" if show else context.get_help())
        raise typer.Exit


@app.command()
def serve(config: ConfigFile = None) -> None:
    """Run the daemon. SIGHUP reloads its settings. SIGTERM or Ctrl-C flushes it to disk and stops it."""
    from tierstore.cli import serve

    serve.run(partial(read_config, config and config.expanduser().absolute()))


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="A name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: Annotated[int, typer.Option(min=128, help="About how long the prompt is.")] = 2000,
    device: Device = None,
    directory: Directory = None,
    as_json: Json = False,
) -> None:
    """Time a real model's first token: cold, from each tier, and after a restart."""
    from tierstore.cli import demo

    result = demo.run(model, tokens, device, directory)
    report(result, as_json, demo.show)
    if not all(run["same_output"] for run in result["runs"]):
        raise ValueError("an output differs from the cold one")


@app.command()
def bench(
    model: Annotated[
        list[str] | None,
        typer.Option(help="llama-8b (the default), llama-70b, llama-70b-tp8, qwen-0.5b, smollm2-135m or deepseek-v3."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="LAYERS,KV_HEADS,HEAD_DIM, or LAYERS,LATENT_DIM for MLA.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32 or fp8.")] = "bf16",
    tokens: Annotated[str, typer.Option(help="Prompt lengths; k is 1,024.")] = "64,1k,4k,32k,128k",
    tiers: Annotated[str, typer.Option(help="The tiers to measure.")] = "hbm,dram,disk",
    samples: Annotated[int, typer.Option(min=1, help="The most for each figure. Slow ones get fewer.")] = 100,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results to a PNG, SVG or PDF.")] = None,
    device: Device = None,
    directory: Directory = None,
    as_json: Json = False,
) -> None:
    """Measure each tier's latency and bandwidth, beside this machine's own limits."""
    from tierstore.cli.bench import plan, run
    from tierstore.cli.bench import report as results

    cases = plan.cases(model or [], shape or [], dtype, tokens)
    if plot:
        results.check_plot_path(plot)
    result = run.run(cases, plan.tiers(tiers), samples, device, directory)
    report(result, as_json, results.show)
    if plot:
        results.plot(result, plot)


@app.command()
@with_daemon
def stats(
    daemon: Target,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")] = 2,
    as_json: Json = False,
) -> None:
    """Show what a running daemon holds, how often it hits, and why it misses."""
    from tierstore.cli import stats

    with daemon.connect() as client:
        if watch:
            stats.watch(client, interval, as_json)
        else:
            report(client.stats(), as_json, partial(stats.show, client))


@config_app.command()
def check(file: Path, as_json: Json = False) -> None:
    """Check a config file, and show the settings that it and the TIERSTORE_* variables give."""
    from tierstore.cli import settings
    from tierstore.config import plain

    report(plain(read_config(file)), as_json, settings.show_summary)


@config_app.command()
@with_daemon
def show(daemon: Target, as_json: Json = False) -> None:
    """Print the running daemon's settings as a config file, without its secrets."""
    from tierstore.cli import settings

    values, origin = settings.in_force(daemon)
    report(values, as_json, lambda _: print(settings.commented(values, origin), end=""))


@app.command()
@with_daemon
def doctor(daemon: Target, as_json: Json = False) -> None:
    """Say what this machine offers, what is missing, and how to fix it."""
    from tierstore.cli import doctor

    result = doctor.examine(daemon)
    report(result, as_json, doctor.show)
    if not result["ok"]:
        raise typer.Exit(1)


def main() -> None:
    """A failure that the user can mend is one line, with no traceback."""
    try:
        status = app(prog_name="tierstore", standalone_mode=False)
    except Exception as error:
        usage = hasattr(error, "format_message")
        if not usage and not isinstance(error, ValueError | OSError | ImportError | MemoryError):
            raise
        message = f"{error.format_message()} See --help." if usage else str(error)  # type: ignore[attr-defined]
        print("tierstore: error:", *message.split(), file=sys.stderr)
        status = 2 if usage else 1
    sys.exit(status)

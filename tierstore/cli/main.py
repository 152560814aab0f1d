"""The commands. Each imports what it needs when it runs, so that the light ones start quickly."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from tierstore.cli import check as check_command

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
config_app = typer.Typer(rich_markup_mode=None)
app.add_typer(config_app, name="config", help="Work with config files.")

app.add_typer(check_command.app)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML config file.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Directory = Annotated[
    Path | None, typer.Option("--dir", help="Where to put the temporary disk tier. By default the user's cache.")
]


def _report(result: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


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
    """Run the daemon. SIGTERM or Ctrl-C flushes it to disk and stops it."""
    from tierstore.config import load_config

    read = partial(load_config, config and config.absolute(), os.environ)
    settings = read()
    from tierstore.cli import serve

    serve.run(settings, read)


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
    _report(result, as_json, demo.show)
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
    from tierstore.cli.bench import plan, report, run

    cases = plan.cases(model or [], shape or [], dtype, tokens)
    if plot:
        report.check_plot_path(plot)
    result = run.run(cases, plan.tiers(tiers), samples, device, directory)
    _report(result, as_json, report.show)
    if plot:
        report.plot(result, plot)


@app.command()
def stats(
    address: Annotated[str | None, typer.Option(help='"unix:PATH" or "HOST:PORT".')] = None,
    token: Annotated[str | None, typer.Option(help="For TCP. By default $TIERSTORE_TOKEN.")] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Show what a running daemon holds, and its counters."""
    from tierstore.cli import stats

    _report(stats.read(address, token, config), as_json, stats.show)


@config_app.command()
def check(file: Path, as_json: Json = False) -> None:
    """Check a config file, and show the settings that it gives."""
    from tierstore.cli import settings

    _report(settings.check(file), as_json, settings.show)


@app.command()
def doctor(config: ConfigFile = None, as_json: Json = False) -> None:
    """Say what this machine offers, what is missing, and how to fix it."""
    from tierstore.cli import doctor

    result = doctor.examine(config)
    _report(result, as_json, doctor.show)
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

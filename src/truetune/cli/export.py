"""The command that turns a run into a model to serve."""

from typing import Annotated

import typer
from rich.text import Text

from truetune import api
from truetune.display.screen import Screen, text


def export(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A new folder, or a file that ends in .gguf. Never overwritten."
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option(metavar="merged|gguf", help="Default: gguf if --out ends so, else merged."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="bf16, f16 or f32; for GGUF also q8_0 or q4_k_m. Default: the smallest float "
            "that keeps what was learned.",
        ),
    ] = None,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to a new Hub repository.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make that repository public. Default: private.")
    ] = False,
) -> None:
    """Write a run's model as merged safetensors or as GGUF, and compare it with the trained one."""
    done = api.export(
        run,
        out,
        format=format,
        dtype=dtype,
        push_to_hub=push_to_hub,
        public=public,
        observer=context.obj,
    )
    lines = {
        "Exported": f"{done.path} ({done.dtype})",
        "Beside the trained model": done.comparison,
        "Uploaded": done.url and f"{done.url} ({'public' if public else 'private'})",
    }
    screen = Screen()
    for name, said in lines.items():
        if said:
            screen.say(Text.assemble((f"{name}: ", "bold"), text(said)))
    for program, command in done.commands.items():
        screen.say(Text(f"Serve it with {program}:", "bold"), text(f"  {command}"))

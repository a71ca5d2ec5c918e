"""A flag for each field of `Options`. Values pass through as text, for `Options` to read."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from truetune.options import Options, flag

CONFIG_HELP = "The same options as YAML. Flags win."


def takes_options(command: Callable[..., None]) -> Callable[..., None]:
    """Fill a command's `**options` from `--config` and the flags. One not given is None."""
    *own, _ = inspect.signature(command).parameters.values()
    config = _parameter("config", str, typer.Option("--config", metavar="FILE", help=CONFIG_HELP))
    signature = inspect.Signature([*own, config, *map(_flag_for, fields(Options))])
    command.__signature__ = signature  # type: ignore[attr-defined]
    return command


def is_switch(option: Field[Any]) -> bool:
    return option.type in (bool, bool | None)


def spelling(option: Field[Any]) -> str:
    """A switch has a negative too, so that a flag can overrule the config file either way."""
    name = flag(option.name)
    return f"{name}/{flag('no_' + option.name)}" if is_switch(option) else name


def default_in_words(option: Field[Any]) -> str:
    if option.default is None:
        return option.metadata["derived"]
    if is_switch(option):
        return "on" if option.default else "off"
    return f"{option.default:g}" if isinstance(option.default, float) else str(option.default)


def _flag_for(option: Field[Any]) -> inspect.Parameter:
    default = default_in_words(option)
    declared = typer.Option(
        spelling(option),
        metavar=None if is_switch(option) else option.metadata["kind"].metavar,
        help=option.metadata["help"] + (f" Default: {default}." if default else ""),
        show_default=False,
        rich_help_panel=option.metadata["group"],
    )
    return _parameter(option.name, bool if is_switch(option) else str, declared)


def _parameter(name: str, kind: type, declared: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, declared]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )

"""A flag for each field of `Options`. Values pass through as text, for `Options` to read."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import partial
from typing import Annotated, Any

import typer

from truetune.options import Options, flag

CONFIG_HELP = "The same options as YAML. Flags win."


def takes_options(command: Callable[..., None]) -> Callable[..., None]:
    """Fill a command's `**options` from `--config` and the flags. One not given is None."""
    config = typer.Option("--config", metavar="FILE", help=CONFIG_HELP)
    return _with(command, [_parameter("config", str, config), *map(_flag_for, fields(Options))])


def takes_run_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The same for a command on a finished run, whose own settings are the defaults."""
    known = {option.name: option for option in fields(Options)}
    fresh = ("device", "trust_remote_code")
    flags = [_flag_for(known[name], "" if name in fresh else "the run's") for name in names]
    return partial(_with, flags=flags)


def _with(command: Callable[..., None], flags: list[inspect.Parameter]) -> Callable[..., None]:
    *own, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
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


def _flag_for(option: Field[Any], default: str = "") -> inspect.Parameter:
    default = default or default_in_words(option)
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

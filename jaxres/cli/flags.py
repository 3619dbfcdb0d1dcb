"""Flags from typed settings. Values stay text here; the settings check them, as they do keywords."""

import argparse
import types
import typing
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from jaxres import settings
from jaxres.errors import JaxresError, suggestion

USAGES = {
    "finetune": "jaxres finetune DATA [--from SOURCE] --out DIR",
    "train": "jaxres train DATA --model NAME --out DIR",
}


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one paragraph, with the nearest flag."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(
            **arguments,
            allow_abbrev=False,  # An abbreviation would stop working when a flag is added.
            argument_default=argparse.SUPPRESS,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=34),
        )

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: --")[2].split("=")[0].split()
        nearest = suggestion(f"--{unknown[0]}", self._option_string_actions) if unknown else ""
        raise JaxresError(f"{message[0].upper()}{message[1:]}.{nearest} See `{self.prog} --help`.")


def add(
    parser: argparse.ArgumentParser, group: type[settings.Settings], leave_out: Collection[str] = ()
) -> None:
    """Adds a flag for each field, under the group's docstring."""
    section = parser.add_argument_group((group.__doc__ or "").removesuffix("."))
    for name, field in group.model_fields.items():
        if name in leave_out:
            continue
        kinds, default = set(_kinds(field.annotation)), field.default
        shown = (
            ("on" if default is True else default) if (default and default != 1) or default is True else None
        )
        shown = " ".join(map(str, shown)) if isinstance(shown, tuple) else shown
        arguments: dict[str, Any] = {"help": f"{field.description}{f' (default: {shown})' if shown else ''}"}
        if bool in kinds:
            arguments["action"] = argparse.BooleanOptionalAction if default is not False else "store_true"
        elif kinds & {dict, ...}:
            arguments |= {"metavar": field.title, "nargs": "+", "action": "extend"}
        else:
            arguments["metavar"] = field.title
        section.add_argument(settings.flag(name), **arguments)


def _kinds(annotation: Any) -> Iterator[Any]:
    """The types in an annotation; `...` stands for a tuple of any length."""
    origin = typing.get_origin(annotation)
    yield origin or annotation
    if origin in (typing.Union, types.UnionType, typing.Annotated, tuple):
        for argument in typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]:
            yield from _kinds(argument)

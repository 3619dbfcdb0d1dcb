"""Flags from typed settings. Values stay text here; the settings check them, as they do keywords."""

import argparse
import contextlib
import itertools
import json
import os
import re
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, NoReturn

from jaxres import settings
from jaxres.cli.table import COMMANDS, Argument
from jaxres.errors import JaxresError, suggestion
from jaxres.recipes.options import NEGATIVE_NUMBER


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one paragraph, with the nearest flag."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(
            **arguments,
            allow_abbrev=False,  # An abbreviation would stop working when a flag is added.
            argument_default=argparse.SUPPRESS,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=34),
        )
        self._negative_number_matcher = NEGATIVE_NUMBER  # Before Python 3.14, -1e-5 is taken for a flag.

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: --")[2].split("=")[0].split()
        nearest = suggestion(f"--{unknown[0]}", self._option_string_actions) if unknown else ""
        raise JaxresError(f"{message[0].upper()}{message[1:]}.{nearest} See `{self.prog} --help`.")


def parse(name: str, words: list[str]) -> dict[str, Any]:
    """A command's arguments. A list or a set of rules may be one word of JSON, which can hold any text, or nothing."""
    found = _parsed(name, words)
    for key in found.keys() & {key for group in COMMANDS[name].groups for key in group.model_fields}:
        value = found[key]
        if isinstance(value, list):
            parts = [_from_json(word, [word]) for word in value]
            if any(isinstance(part, dict) for part in parts):
                rules = (
                    settings.check(Annotated[dict[str, Any], settings.Rules], part, key) for part in parts
                )
                found[key] = {left: right for own in rules for left, right in own.items()}
            else:
                found[key] = [word for part in parts for word in part]
        elif key in ("classes", "tree") and not os.path.exists(value):
            found[key] = (
                int(value) if key == "classes" and value.isdecimal() else _from_json(value, value, True)
            )
    return found


def _from_json(word: str, otherwise: Any, nested: bool = False) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(word)
        if isinstance(value, dict) or (
            isinstance(value, list) and (nested or all(isinstance(item, str) for item in value))
        ):
            return value
    return otherwise


def _parsed(name: str, words: list[str]) -> dict[str, Any]:
    """`--label-column` and `--task` take several words, but leave SOURCE and DATA theirs."""
    positionals = [flag for flag, _ in COMMANDS[name].arguments if not flag.startswith("-")]
    parser = parser_of(name)
    for attempt in _giving_back(words, len(positionals)):
        with contextlib.suppress(JaxresError):
            found = vars(parser.parse_intermixed_args(attempt))
            if "config" in found or all(found[positional] is not None for positional in positionals):
                return found
    return vars(parser.parse_intermixed_args(words))


def _giving_back(words: list[str], most: int) -> Iterator[list[str]]:
    """The words, and then the same with up to `most` last words of such a flag as no part of it."""
    yield words
    for count, (start, flag) in itertools.product(range(1, most + 1), enumerate(words)):
        values = list(itertools.takewhile(lambda word: not word.startswith("-"), words[start + 1 :]))[:-count]
        if flag in ("--label-column", "--task", "--ignore-label") and values:
            yield [
                *words[:start],
                *(f"{flag}={value}" for value in values),
                *words[start + 1 + len(values) :],
            ]


def parser_of(name: str) -> Parser:
    """A command's parser. Its help has the usual flags first, and then each group under its docstring."""
    command = COMMANDS[name]
    parser = Parser(
        prog=f"jaxres {name}",
        usage=command.usage and f"jaxres {name} {command.usage} [options]",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.\n\n  jaxres {name} {command.example}",
        epilog=command.epilog,
        add_help=False,
    )
    usual, general = (
        parser.add_argument_group("Most runs need only these"),
        parser.add_argument_group("General"),
    )
    arguments = {
        flag: (general if flag.startswith("-") else parser, more) for flag, more in command.arguments
    }
    for group in command.groups:
        section = parser.add_argument_group((group.__doc__ or "").removesuffix("."))
        arguments |= {flag: (section, more) for flag, more in _flags(group, scratch=name == "train")}
    for flag in command.usual:
        usual.add_argument(flag, **arguments.pop(flag)[1])
    for flag, (place, more) in arguments.items():
        place.add_argument(flag, **more)
    general.add_argument("--json", action="store_true", help="print the result as one JSON object")
    general.add_argument("--quiet", action="store_true", help="print no progress or notices")
    general.add_argument("-h", "--help", action="help", help="show this help")
    return parser


def _flags(group: type[settings.Settings], scratch: bool) -> Iterator[Argument]:
    for name, field in group.model_fields.items():
        kinds, default = set(_kinds(field.annotation)), field.default
        description = re.sub(r"\{(.*?)\|(.*?)\}", r"\2" if scratch else r"\1", field.description or "")
        if default is True:
            description += " (default: on)"
        elif default and default != 1:
            description += (
                f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
            )
        more: dict[str, Any] = {"metavar": field.title}
        if bool in kinds:
            more = {"action": "store_true" if default is False else argparse.BooleanOptionalAction}
        elif name == "pixel_range":
            more = {"nargs": 2, "metavar": tuple(str(field.title).split())}
        elif kinds & {dict, ...}:
            more |= {"nargs": "+", "action": "extend"}
        yield settings.flag(name), more | {"help": description}


def _kinds(annotation: Any) -> Iterator[Any]:
    """The types in an annotation; `...` stands for a tuple of any length."""
    origin = typing.get_origin(annotation)
    yield origin or annotation
    if origin in (typing.Union, types.UnionType, typing.Annotated, tuple):
        for argument in typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]:
            yield from _kinds(argument)

"""Options as text: JSON, or a command line that gives the same options back."""

import contextlib
import json
import os
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from jaxres import files, settings
from jaxres.errors import JaxresError
from jaxres.recipes import refusals
from jaxres.recipes.config import read_config
from jaxres.recipes.options import GROUP_OF, NEGATIVE_NUMBER, RECIPE_GROUPS, RunOptions
from jaxres.recipes.recipe import Recipe

_NOT_REPEATED = ("overwrite", "callback")
"""Running a command again resumes it, and a callback cannot change the run."""
_RECIPE_OPTIONS = [name for group in RECIPE_GROUPS for name in group.model_fields]
_ALWAYS_SHOWN = ("label_smoothing", "flip", "seed")


def plain(value: Any) -> Any:
    """An option's value as JSON takes it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple) and not hasattr(value, "_fields") and len(value) < 10_000:
        if all(isinstance(item, str | int | float) for item in value):
            return list(value)
    elif isinstance(value, str | int | float | None) or (
        isinstance(value, dict) and all(isinstance(item, str | float) for item in value.values())
    ):
        return value
    return f"<{type(value).__name__} from Python>"


def as_command(command: str, arguments: list[Any], flags: Mapping[str, Any]) -> str:
    """The command as a shell takes it."""
    places = [str(plain(argument)) for argument in arguments]
    words = shlex.join(f"./{place}" if place.startswith("-") else place for place in places)
    shown = {name: _checked(name, value) for name, value in flags.items() if name not in _NOT_REPEATED}
    return f"jaxres {command} {words} {as_flags(shown)}"


def as_flags(values: Mapping[str, Any]) -> str:
    """Options as a shell takes them."""
    return shlex.join(word for name, value in values.items() for word in _words(name, value))


def resolved(recipe: Recipe, options: RunOptions) -> dict[str, Any]:
    """Every option with its value in a run, as JSON takes it."""
    values = dict(options) | {name: getattr(recipe, name) for name in _RECIPE_OPTIONS}
    values["teacher"] = options.teacher
    if not recipe.optimizer:
        values |= dict.fromkeys(refusals.SET_BY_OPTIMIZER) | {"optimizer": options.optimizer}
    return {name: plain(value) for name, value in values.items()}


def recipe_flags(recipe: Recipe, options: RunOptions, unsupported: Collection[str] = ()) -> str:
    """The flags that give this recipe: what the user gave, and what jaxres chose that is not off or as usual."""
    values, given = resolved(recipe, options), options.given
    unsaid = {name: plain(value) for name, value in RunOptions() if name not in _ALWAYS_SHOWN}
    unsaid |= {"metric": values["metric"], "freeze_late": [], "mimic": 0, "small_first": 0, "pad": 0}
    unsaid |= {"warmup": 0} if recipe.warmup_epochs is not None else {}
    unsaid |= {name: values[name] for name in unsupported if name in values}
    return as_flags(
        {
            name: values[name]
            for name in _RECIPE_OPTIONS
            if name in given or name not in unsaid or values[name] != unsaid[name]
        }
    )


def with_config(config: files.Location | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are not None, over those of a config file."""
    return (read_config(config) if config else {}) | {k: v for k, v in given.items() if v is not None}


def _checked(name: str, value: Any) -> Any:
    """A keyword's value in its one spelling. If it is wrong, the command says so later."""
    if name in GROUP_OF and value is not None:
        with contextlib.suppress(JaxresError):
            return getattr(GROUP_OF[name].of({name: value}), name)
    return value


def _words(name: str, given: Any) -> list[str]:
    flag = settings.flag(name)
    if name in ("classes", "tree") and not isinstance(given, str | os.PathLike | int | None):
        nested = isinstance(given, Mapping) or name == "tree"  # A word would be taken for a file.
        return [flag, json.dumps(given if nested else list(map(str, given)), ensure_ascii=False, default=str)]
    value = plain(given)
    if value is None:
        return []
    if value is True:
        return [flag]
    if value is False:
        is_off_anyway = name not in GROUP_OF or GROUP_OF[name].model_fields[name].default is False
        return [] if is_off_anyway else [settings.flag(f"no_{name}")]
    if isinstance(value, list) and name in ("size", "train_size", "groups"):
        return [flag, ("-" if name == "groups" else "x").join(map(str, value))]
    if not isinstance(value, list | dict):
        return [f"{flag}={value}"] if _looks_like_a_flag(str(value)) else [flag, str(value)]

    if isinstance(value, dict):
        words = [f"{left}={right}" for left, right in value.items()]
        survives = settings.rules(words) == {left: str(right) for left, right in value.items()}
    else:
        words, survives = list(map(str, value)), True
    if (
        survives
        and words
        and not any(_looks_like_a_flag(word) or word.startswith(("[", "{")) for word in words)
    ):
        return [flag, *words]
    return [flag, json.dumps(value if isinstance(value, dict) else words, ensure_ascii=False)]


def _looks_like_a_flag(word: str) -> bool:
    return word.startswith("-") and not NEGATIVE_NUMBER.match(word)

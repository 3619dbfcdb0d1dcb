"""All options of a run, from keywords and a config file."""

import dataclasses
import os
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from jaxres import files, settings
from jaxres.errors import JaxresError, brief
from jaxres.settings import Hints
from jaxres.training import config

_MOST_CONFIG_BYTES = 1_000_000
_NEGATED = {
    name
    for group in (*config.GROUPS, Hints, settings.Pruning, settings.Splitting)
    for name, field in group.model_fields.items()
    if field.default is not False
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The groups of `jaxres.training.config`, and the hints."""

    start: config.Start
    layout: settings.Layout
    validation: config.Validation
    recipe: config.Recipe
    augmenting: config.Augmenting
    objective: config.Objective
    update: config.Update
    computation: config.Computation
    running: config.Running
    watching: config.Watching
    cluster: config.Cluster
    hints: Hints

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """Checks the keywords, and sorts them into their groups."""
        groups: tuple[Any, ...] = (*config.GROUPS, Hints)
        settings.refuse_unknown(keywords, *groups)
        return cls(*(group.of(keywords) for group in groups))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Options":
        """The options with these values for those that were left out."""
        given = {name for group in vars(self).values() for name in group.model_fields_set}
        return self.changed({name: value for name, value in defaults.items() if name not in given})

    def changed(self, values: Mapping[str, Any]) -> "Options":
        """The options with these values, which are not checked."""

        def filled(group: settings.Settings) -> Any:
            return group.model_copy(update={k: v for k, v in values.items() if k in type(group).model_fields})

        return Options(*map(filled, vars(self).values()))

    def values(self, only_given: bool = False) -> dict[str, Any]:
        """Every option as plain data. An object of the user's stands as the name of its type."""
        return {
            name: plain(value)
            for group in vars(self).values()
            for name, value in group
            if name in group.model_fields_set or not only_given
        }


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
    """The command as a shell takes it. Running it again resumes, so --overwrite is left out."""
    words = shlex.join(str(plain(argument)) for argument in arguments)
    shown = {name: plain(value) for name, value in flags.items() if name != "overwrite"}
    return f"jaxres {command} {words} {as_flags(shown)}"


def as_flags(values: Mapping[str, Any]) -> str:
    """Plain options as a shell takes them."""
    words = []
    for name, value in values.items():
        if isinstance(value, dict):
            value = [f"{left}={right}" for left, right in value.items()]
        if name.endswith("size") and isinstance(value, list):
            value = "x".join(map(str, value))
        if value is False:
            words += [settings.flag(f"no_{name}")] * (name in _NEGATED)
        elif value is True:
            words.append(settings.flag(name))
        elif value not in (None, []):
            words += [settings.flag(name), *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def with_config(config: files.Location | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are not None, over those of a config file."""
    return (read_config(config) if config else {}) | {k: v for k, v in given.items() if v is not None}


def read_config(location: files.Location) -> dict[str, Any]:
    """The keywords in a YAML or JSON file, whose keys are spelt like the flags or like the keywords."""
    path = files.locate(location)
    if path.exists() and path.stat().length > _MOST_CONFIG_BYTES:
        raise JaxresError(f"{path} is over 1 MB, too large for a config file. Check the path.")
    try:
        found = yaml.safe_load(files.read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise JaxresError(f"{path} is not valid YAML or JSON: {brief(error)}. Correct it.") from error
    if not isinstance(found, dict | None):
        raise JaxresError(f"{path} should have lines such as `epochs: 10`. Write it as YAML or JSON.")
    keywords: dict[str, Any] = {}
    for key, value in (found or {}).items():
        name = str(key).lower().lstrip("-").replace("-", "_")
        name = "source" if name == "from" else name
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name in keywords:
            raise JaxresError(f"{path} sets {key} twice, in two spellings. Remove one.")
        keywords[name] = value
    return keywords

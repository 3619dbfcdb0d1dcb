"""Options as text: read from a config file, and written as JSON or as a command line."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from jaxres import files, settings
from jaxres.errors import JaxresError, brief
from jaxres.recipes.options import FLAG_GROUPS

_MOST_CONFIG_BYTES = 1_000_000
_NEGATED = {
    name
    for group in (*FLAG_GROUPS, settings.Pruning, settings.Splitting)
    for name, field in group.model_fields.items()
    if field.default is not False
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

"""Reading a config file. Its values stay text, as those of flags do, and each option's type reads its own.

YAML's own guesses would make 8 of `epochs: 010`, and False of a class called `no`.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, ClassVar

import yaml

from jaxres import files, settings
from jaxres.errors import JaxresError, brief
from jaxres.recipes.options import GROUP_OF

_MOST_BYTES = 1_000_000
_TAG = "tag:yaml.org,2002:"


class _Null(str):
    """`null`, `~` or nothing. It leaves an option unset, and within a list it is a name like any other."""


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_TextLoader.add_constructor(f"{_TAG}null", lambda _, node: _Null(node.value))


def read_config(location: files.Location) -> dict[str, Any]:
    """The keywords in a YAML or JSON file, whose keys are spelt like the flags or like the keywords."""
    path = files.locate(location)
    if path.exists() and path.stat().length > _MOST_BYTES:
        raise JaxresError(f"{path} is over 1 MB, too large for a config file. Check the path.")
    try:
        found = _parsed(files.read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise JaxresError(f"{path} is not valid YAML or JSON: {brief(error)}. Correct it.") from error
    if not isinstance(found, dict | _Null | None):
        raise JaxresError(f"{path} should have lines such as `epochs: 10`. Write it as YAML or JSON.")
    keywords: dict[str, Any] = {}
    for key, written in found.items() if isinstance(found, dict) else ():
        name, value = _keyword(str(key), None if isinstance(written, _Null) else written)
        if name in keywords:
            raise JaxresError(f"{path} sets {key} twice, in two spellings. Remove one.")
        keywords[name] = value
    return {name: value for name, value in keywords.items() if value is not None}


def _parsed(text: str) -> Any:
    """JSON comes first, since YAML takes no tabs, and reads some of JSON's escapes in another way."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        return yaml.load(text, _TextLoader)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it sets {key} twice")
        found[key] = value
    return found


def _keyword(key: str, value: Any) -> tuple[str, Any]:
    name = re.sub(r"[-\s]", "_", key.strip().lower().lstrip("-"))
    if name.startswith("no_") and name.removeprefix("no_") in GROUP_OF:
        return name.removeprefix("no_"), None if value is None else not settings.check(bool, value, key)
    if name == "classes" and isinstance(value, str) and value.isdecimal():
        return name, int(value)
    return "source" if name == "from" else name, value

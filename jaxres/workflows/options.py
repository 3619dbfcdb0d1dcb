"""All options of a run, from keywords and a config file."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import yaml

from jaxres import files, settings
from jaxres.errors import JaxresError, brief
from jaxres.settings import Hints
from jaxres.training import config

_MOST_CONFIG_BYTES = 1_000_000


@dataclasses.dataclass(frozen=True)
class Options:
    """The groups of `jaxres.training.config`, and the hints."""

    start: config.Start
    validation: config.Validation
    recipe: config.Recipe
    update: config.Update
    computation: config.Computation
    running: config.Running
    cluster: config.Cluster
    hints: Hints

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """Checks the keywords, and sorts them into their groups."""
        groups: tuple[Any, ...] = (*config.GROUPS, Hints)
        settings.refuse_unknown(keywords, *groups)
        return cls(*(group.of(keywords) for group in groups))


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

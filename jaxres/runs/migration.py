"""Reading the `run.json` of format version 1, whose identity was every option's resolved value."""

import re
from collections.abc import Mapping
from typing import Any

from jaxres.checkpoint.model_folder import Saved
from jaxres.recipes.recipe import Recipe
from jaxres.runs import identity
from jaxres.settings import Pruning, Splitting

_PREPROCESSING = (
    *("size", "crop", "keep_sized", "squash", "crop_rounding", "interpolation"),
    *("mean", "std", "mean_image", "standardize", "channels"),
)
_DIGESTS = ("starting weights", "training data", "validation data", "groups of channels")
_MAIN_METRICS = {"classification": "top1", "multi_label": "map", "segmentation": "miou"}
_NOT_COMPARABLE = ("loss", "optimizer function", "teacher")
"""These were hashes of a traced program's text or of every layer field."""


def from_version_1(about: Mapping[str, Any], saved: Saved | None) -> dict[str, Any]:
    """Its `identity` and `recipe` as they are stored today, given one of its models.

    The recipe lacks the fields of `resolve.length`, which version 1 computed as that does.
    """
    old, config, purpose = about["identity"], about["config"], about["command"].split()[1]
    given = {name.replace("-", "_") for name in re.findall(r" --(?:no-)?([a-z-]+)", about["command"])}
    surgery = {
        name: old[name] for group in (Pruning, Splitting) for name in group.model_fields if name in old
    }
    options = {name: config[name] for name in config if name in given & identity.CHOICES}
    options |= {name: value for name, value in surgery.items() if name in given}

    recipe = {
        name: value for name, value in config.items() if name in Recipe.model_fields and value is not None
    }
    recipe |= {
        "teacher": config["teacher"] is not None,
        "momentum_is_beta": "momentum" in given,
        "surgery": surgery,
    }
    if str(config["optimizer"]).startswith("<"):
        recipe["optimizer"] = None
        del options["optimizer"]
    if old["factor on a new head's rate"] and recipe["optimizer"] and "lr" not in given:
        recipe["new_head_factor"] = 10.0 if recipe["optimizer"] == "sgd" else 5e-3 / recipe["lr"]

    inputs = {name: old[name] for name in _DIGESTS if name in old}
    inputs |= {name: identity.UNKNOWN if old[name] else None for name in _NOT_COMPARABLE}
    if saved:
        several = "multi_label" if saved.bundle.multi_label else "classification"
        kind = "segmentation" if config["scales"] else several
        recipe["metric"] = _MAIN_METRICS[kind]
        inputs |= (
            {} if surgery else {"task": kind}
        )  # A cut multi-label model may be given one label for each image.
    inputs["preprocessing"] = {name: old[name] for name in _PREPROCESSING}
    if saved and any(key.startswith("params/group/") for key in saved.bundle.entries):
        purpose = "grouping"
    elif (
        saved and saved.graph and not surgery
    ):  # After a cut, the run did not store the network that it came from.
        inputs["network"] = identity.of_graph(saved.graph)
    return {
        "identity": {"version": 1, "options": options, "inputs": inputs | {"command": purpose}},
        "recipe": recipe,
    }

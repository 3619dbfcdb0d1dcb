"""Take any pretrained ResNet checkpoint, change it, and train on from it, in JAX and Flax.

The names in `__all__` are the public interface. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxres.errors import JaxresError
from jaxres.version import __version__

if TYPE_CHECKING:
    from jaxres import architectures, layers
    from jaxres.data.images import read_image
    from jaxres.model import Model
    from jaxres.surgery.fold import fold_batch_norm
    from jaxres.surgery.head import cut, replace_head
    from jaxres.surgery.stem import adapt_stem
    from jaxres.workflows.exporting import export
    from jaxres.workflows.finetuning import finetune, train
    from jaxres.workflows.models import create, from_module, load, save
    from jaxres.workflows.own_loop import make_step
    from jaxres.workflows.predicting import predict
    from jaxres.workflows.pruning import prune
    from jaxres.workflows.reading import read_tensors
    from jaxres.workflows.reports import report
    from jaxres.workflows.scoring import evaluate
    from jaxres.workflows.splitting import split
    from jaxres.workflows.variables import average, cast, diff, drop, graft, rename, restore, select

_HOMES = {
    "data.images": ("read_image",),
    "model": ("Model",),
    "surgery.fold": ("fold_batch_norm",),
    "surgery.head": ("cut", "replace_head"),
    "surgery.stem": ("adapt_stem",),
    "workflows.exporting": ("export",),
    "workflows.finetuning": ("finetune", "train"),
    "workflows.models": ("create", "from_module", "load", "save"),
    "workflows.own_loop": ("make_step",),
    "workflows.predicting": ("predict",),
    "workflows.pruning": ("prune",),
    "workflows.reading": ("read_tensors",),
    "workflows.reports": ("report",),
    "workflows.scoring": ("evaluate",),
    "workflows.splitting": ("split",),
    "workflows.variables": ("average", "cast", "diff", "drop", "graft", "rename", "restore", "select"),
}

__all__ = [
    "JaxresError",
    "Model",
    "__version__",
    "adapt_stem",
    "architectures",
    "average",
    "cast",
    "create",
    "cut",
    "diff",
    "drop",
    "evaluate",
    "export",
    "finetune",
    "fold_batch_norm",
    "from_module",
    "graft",
    "layers",
    "load",
    "make_step",
    "predict",
    "prune",
    "read_image",
    "read_tensors",
    "rename",
    "replace_head",
    "report",
    "restore",
    "save",
    "select",
    "split",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in ("architectures", "layers"):
        return importlib.import_module(f"jaxres.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxres.{home}"), name)
    raise AttributeError(f"module 'jaxres' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__

"""Building a segmentation network on a model's backbone."""

from typing import Any

from jaxres.architectures.segmentation import SEGMENTERS
from jaxres.errors import JaxresError
from jaxres.graph import backbone, channels, weights
from jaxres.graph.trace import trace
from jaxres.model import Model
from jaxres.pruning import choosing, criteria, cutting
from jaxres.surgery import head, trees


def on(model: Model, name: str, classes: list[str], seed: int, **fields: Any) -> tuple[Model, list[str]]:
    """PSPNet or ICNet with the model's backbone, and the keys of its new parameters.

    A `filter_scale` also narrows the backbone, which keeps its largest filters.
    """
    if fields.get("filter_scale", 1) < 1:
        model = cutting.without_standardisation(head.replace_head(_backbone(model), 1))
        coupling = channels.couple(model.require_graph("narrow the model"), model.preprocessing.size)
        choice = choosing.Choice(coupling, criteria.l1(model, coupling), (), None)
        model = cutting.cut(model, coupling, choice.mask(choice.evenly(fields["filter_scale"])))
    body = _backbone(model)
    graph = trace(
        SEGMENTERS[name](body.graph, len(classes), parent=None, **fields), model.preprocessing.bands
    )
    wanted = fields.get("output_stride", 0)
    if wanted & (wanted - 1) or (
        model.segments and wanted > max(backbone.reductions(body.require_graph("dilate")).values())
    ):
        raise JaxresError(
            f"--output-stride cannot be {wanted}. Give a power of 2, at most that of the source."
        )
    own = trees.flatten(body.variables)
    new = trees.flatten(weights.random_variables(graph, model.preprocessing.size, seed))
    built = head.with_graph(body, graph, new | own)
    return head.replace_head(built, classes, seed=seed), [
        k for k in new if k not in own and k.startswith("params/")
    ]


def uncropped(model: Model, crop: float | None) -> Model:
    """A segmentation network without a centre crop, since a mask covers the whole image. Any other stays as it is."""
    if not (model.graph and model.segments):
        return model
    if crop not in (None, 1):
        raise JaxresError("A segmentation network sees whole images. Leave out --crop.")
    return model.replace(preprocessing=model.preprocessing.whole())


def _backbone(model: Model) -> Model:
    return head.with_graph(model, backbone.of(model.require_graph("build on the model")), classes=None)

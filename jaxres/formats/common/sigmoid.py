"""Our models end in logits, so a classifier's last sigmoid is left out."""

import numpy as np

from jaxres import layers
from jaxres.entry import Entry
from jaxres.formats.common.composer import Composer


def left_out(net: Composer, output: str) -> tuple[str, dict[str, str]]:
    """The logits under a last sigmoid, and what that assumes.

    A lone logit gets a 0 before it, so that the softmax is that sigmoid.
    """
    last = net.layer(output)
    if not isinstance(last, layers.Activation) or last.kind != "sigmoid":
        return output, {}
    (logits,) = net.nodes[output].inputs
    head = net.head(logits)
    if head is None:
        return output, {}
    if net.shapes[logits] != (1,):
        return logits, {"classes": "one class is right for each image, although the model ends in a sigmoid"}
    net.nodes[head] = net.nodes[head].changed(features=2)
    for key in {f"params/{head}/kernel", f"params/{head}/bias"} & net.tensors.keys():
        value = net.tensors[key].read()
        net.tensors[key] = Entry.of(np.concatenate([np.zeros_like(value), value], axis=-1))
    return logits, {"classes": "its one sigmoid is the probability of the second of two classes"}

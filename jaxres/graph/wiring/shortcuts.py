"""The choices in how a block's shortcut and its sum are made."""

import dataclasses

from jaxres import layers
from jaxres.errors import JaxresError
from jaxres.graph import editing
from jaxres.graph.graph import Graph
from jaxres.graph.wiring import parts
from jaxres.graph.wiring.parts import Block

_SHRINKERS = (layers.Subsample, layers.AvgPool, layers.MaxPool)
_SHRINKS = ("", "pool_", "max_")
PROJECTED = tuple(f"{shrink}conv" for shrink in _SHRINKS)
WEIGHTLESS = (
    *(shrink + way for way in ("pad", "pad_end", "pad_front", "repeat") for shrink in _SHRINKS),
    "none",
)
ENDS = ("sum_act", "act_sum", "act_sum_act", "sum", "sum_norm_act", "plain")


def _changing(graph: Graph) -> list[Block]:
    """The blocks whose shortcut shrinks the map, or widens it without weights."""
    return [
        own for own in parts.blocks(graph) if own.stride > 1 or own.of_shortcut(layers.Pad, layers.Concat)
    ]


def kind(graph: Graph) -> str | None:
    """That of the last shortcut that changes the shape."""
    if not (changing := _changing(graph)):
        return None
    block = next(
        (own for own in changing[::-1] if own.of_shortcut(layers.Conv, layers.Pad, layers.Concat)), None
    )
    if block is None:
        return None
    shrink = "pool_" * bool(block.of_shortcut(layers.AvgPool)) or "max_" * bool(
        block.of_shortcut(layers.MaxPool)
    )
    if block.of_shortcut(layers.Conv, layers.Concat):
        return shrink + ("conv" if block.of_shortcut(layers.Conv) else "repeat")
    before, after = block.of_shortcut(layers.Pad)[-1].layer.settings()["channels"]
    return shrink + ("pad" if before and after else "pad_end" if after else "pad_front")


def kinds(graph: Graph) -> tuple[str, ...]:
    """Those that its weights allow."""
    return PROJECTED if (kind(graph) or "").endswith("conv") else WEIGHTLESS


def with_kind(graph: Graph, value: str) -> Graph:
    """Sets how shortcuts shrink the map: every second pixel, `pool_` or `max_`; and how they widen it."""
    shrink = next(word for word in reversed(_SHRINKS) if value.startswith(word))
    for block in _changing(graph):
        if value == "none":
            graph = graph if block.of_shortcut(layers.Conv) else _without_sum(graph, block)
            continue
        graph = with_shrink(graph, block, block.stride, shrink)
        if block.of_shortcut(layers.Pad, layers.Concat) and not value.endswith("conv"):
            graph = _widened(graph, parts.block(graph, block.path), value.removeprefix(shrink))
    return graph


def with_shrink(graph: Graph, block: Block, stride: int, shrink: str) -> Graph:
    """The graph with another stride in one shortcut, made in one of `_SHRINKS`' ways."""
    graph = editing.without(graph, [node.name for node in block.of_shortcut(*_SHRINKERS)])
    block = parts.block(graph, block.path)
    convs = block.of_shortcut(layers.Conv)
    graph = graph.with_nodes(*(conv.changed(stride=1 if shrink else stride) for conv in convs))
    if stride == 1 or (convs and not shrink):
        return graph
    reader = next(iter(convs or block.shortcut), None)
    pool = {"pool_": layers.AvgPool, "max_": layers.MaxPool}.get(shrink)
    layer = pool(stride, stride, "same", parent=None) if pool else layers.Subsample(stride, parent=None)
    name = f"{block.path}/{'shortcut/' * bool(reader)}{'pool' if pool and reader else 'subsample'}"
    source = reader.inputs[0] if reader else block.source
    return editing.inserted(graph, name, layer, source, reader.name if reader else block.add)


def _widened(graph: Graph, block: Block, way: str) -> Graph:
    shapes, node = graph.shapes(), block.of_shortcut(layers.Pad, layers.Concat)[-1]
    narrow, wide = shapes[node.inputs[0]][-1], shapes[node.name][-1]
    extra, source = wide - narrow, node.inputs[:1]
    if way == "repeat":
        if wide % narrow:
            raise JaxresError(f"The {narrow} channels of {block.path} cannot be repeated to {wide}.")
        return graph.with_nodes(
            dataclasses.replace(node, layer=layers.Concat(parent=None), inputs=source * (wide // narrow))
        )
    before = {"pad": extra // 2, "pad_end": 0, "pad_front": extra}[way]
    layer = layers.Pad(channels=(before, extra - before), parent=None)
    return graph.with_nodes(dataclasses.replace(node, layer=layer, inputs=source))


def _without_sum(graph: Graph, block: Block) -> Graph:
    add = dataclasses.replace(graph.by_name[block.add], inputs=(block.branch,))
    return editing.without(graph.with_nodes(add), [block.add, *(node.name for node in block.shortcut)])


def _pre_activated(graph: Graph) -> list[Block]:
    """The blocks that begin with a norm and an activation, but for those whose shortcut has its own."""
    return [
        own
        for own in parts.blocks(graph)
        if own.convs[0].inputs == (f"{own.path}/act1",) and f"{own.path}/norm1" in graph.by_name
        if not own.of_shortcut(layers.Activation)
    ]


def _group(graph: Graph, which: str) -> list[Block]:
    every = _pre_activated(graph)
    first = [own for own in every[:1] if own.path == "stage1/block0"]
    rest = [own for own in every[len(first) :] if bool(own.shortcut) == (which == "changing")]
    return first if which == "first" else rest


def source(which: str, graph: Graph) -> str | None:
    """What the shortcuts of the "first" pre-activation block, of the "changing" ones or of the "other" ones read."""
    found = _group(graph, which)
    return ("activated" if found[0].source == f"{found[0].path}/act1" else "input") if found else None


def with_source(which: str, graph: Graph, value: str) -> Graph:
    """Sets it."""
    for block in _group(graph, which):
        new = f"{block.path}/act1" if value == "activated" else graph.by_name[f"{block.path}/norm1"].inputs[0]
        reader = block.shortcut[0] if block.shortcut else graph.by_name[block.add]
        graph = graph.with_nodes(editing.rewired(reader, block.source, new))
    return editing.in_order(graph)


def end(graph: Graph) -> str | None:
    """The order of the last steps of blocks that normalise after their convolutions."""
    block = next(iter(parts.blocks(graph)), None)
    if (
        not block
        or _pre_activated(graph)
        or graph.by_name[block.convs[0].inputs[0]].name.startswith(f"{block.path}/norm")
    ):
        return None
    before = "act_" * isinstance(graph.by_name[block.branch].layer, layers.Activation)
    after = [type(node.layer) for node in graph.readers(block.add)]
    return (
        before
        + "sum"
        + ("_norm_act" if after == [layers.BatchNorm] else "_act" * (f"{block.path}/out" in graph.by_name))
    )


def ends(graph: Graph) -> tuple[str, ...]:
    """Those that its weights allow."""
    every = parts.blocks(graph)
    is_normed = all(isinstance(graph.by_name[own.branch].layer, layers.BatchNorm) for own in every)
    is_projected = any(own.of_shortcut(layers.Conv) for own in every)
    allowed = {"sum_norm_act": is_normed, "plain": not is_projected}
    return tuple(value for value in ENDS if allowed.get(value, True)) if end(graph) == "sum_act" else ()


def with_end(graph: Graph, value: str) -> Graph:
    """Changes the usual end, a sum and then the activation. A "plain" network has no shortcuts."""
    for block in parts.blocks(graph):
        out = graph.by_name.get(f"{block.path}/out")
        if value == "plain":
            graph = _without_sum(graph, block)
        elif value == "sum_norm_act":
            norm = graph.by_name[block.branch]
            graph = editing.inserted(editing.without(graph, [norm.name]), norm.name, norm.layer, block.add)
        elif out:
            if value.startswith("act"):
                graph = editing.inserted(
                    graph, f"{block.path}/act{len(block.convs)}", out.layer, block.branch
                )
            graph = graph if value.endswith("act") else editing.without(graph, [out.name])
    return graph

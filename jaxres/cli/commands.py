"""What each command does. Each returns its result twice: as data for `--json`, and as text."""

import dataclasses
import shlex
from typing import TYPE_CHECKING, Any

import jaxres
from jaxres import console
from jaxres.errors import JaxresError, some
from jaxres.settings import Hints
from jaxres.surgery import tables
from jaxres.workflows import inspection, options

if TYPE_CHECKING:
    from jaxres.workflows.runs import Run

Result = tuple[dict[str, Any], str]
_MOST_TENSORS_UNASKED = 20


def demo(out: str, **more: Any) -> Result:
    from jaxres.workflows.demo import demo

    return _of_run(demo(out, **more))


def finetune(**arguments: Any) -> Result:
    in_file = options.read_config(arguments["config"]) if "config" in arguments else {}
    for name, shown in (("data", "DATA"), ("out", "--out")):
        if not arguments.get(name) and not in_file.get(name):
            raise JaxresError(
                f"{shown} is missing. The command is: jaxres finetune DATA [--from SOURCE] --out DIR"
            )
    return _of_run(jaxres.finetune(**arguments))


def evaluate(source: str, data: str, **more: Any) -> Result:
    metrics = jaxres.evaluate(source, data, **more)
    return metrics, tables.scores(metrics)


def predict(source: str, images: list[str], **more: Any) -> Result:
    predictions = jaxres.predict(source, images, **more)
    rows = [(found["image"], f"{found['probability']:6.1%}", found["label"]) for found in predictions]
    return {"predictions": predictions}, tables.as_text(rows)


def inspect(source: str, tensors: bool = False, **hints: Any) -> Result:
    facts = inspection.inspect(source, Hints.only(hints))
    entries = (
        facts["entries"] if tensors else facts["entries"][: _MOST_TENSORS_UNASKED * ("problem" in facts)]
    )
    rows = [("format", facts["format"]), ("tensors", f"{facts['tensors']:,}")]
    sections = []
    if "problem" in facts:
        rows.append(("network", facts["problem"]))
    else:
        rows += [("dialect", facts["dialect"])] * bool(facts["dialect"])
        rows += [
            ("params", f"{facts['params']:,}"),
            ("MACs", f"{facts['macs']:,}"),
            ("input", facts["input"]),
        ]
        names = some([repr(name) for name in facts["classes"]], 3)
        rows.append(("classes", f"{len(facts['classes']):,}: {names}" if names else "none: a backbone"))
        rows += [("assumed", text) for text in facts["assumptions"]]
        rows += [("unused", some(facts["unused"], 3))] * bool(facts["unused"])
        parts = [
            (part["path"], "x".join(map(str, part["output"])), part["params"]) for part in facts["parts"]
        ]
        sections.append(tables.as_text([("path", "output", "params"), *parts]))
    if entries:
        listed = tables.as_text([(entry["name"], tuple(entry["shape"]), entry["dtype"]) for entry in entries])
        sections.append(listed + "\n... --tensors lists them all." * (len(entries) < facts["tensors"]))
    if not tensors and "problem" not in facts:
        del facts["entries"]
    return facts, "\n\n".join([tables.as_text(rows), *sections])


def diff(source: str, other: str, **hints: Any) -> Result:
    found = jaxres.diff(source, other, **hints)
    return dataclasses.asdict(found), str(found)


def convert(source: str, out: str, overwrite: bool = False, **hints: Any) -> Result:
    model = jaxres.load(source, **hints)
    jaxres.export(model, out, overwrite=overwrite)
    return {"out": out, "params": model.params, "macs": model.macs}, f"Saved {model} in {out}."


def _of_run(run: "Run") -> Result:
    metrics = run.metrics
    text = (
        f"Best model, from step {metrics['best_step']} of {metrics['steps']}: {tables.scores(metrics)}.\n"
        f"It took {console.clock(metrics['seconds'])}. Use it with: jaxres predict {shlex.quote(run.out)} IMAGE"
    )
    return metrics | {"out": run.out}, text

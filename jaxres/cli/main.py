"""The commands and their arguments. Nothing heavy is imported until one runs."""

import argparse
import atexit
import contextlib
import gc
import json
import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jaxres import console
from jaxres.cli import flags
from jaxres.errors import HostLostError, JaxresError, suggestion
from jaxres.settings import Hints, Inference, Layout, Predicting, Pruning, Splitting
from jaxres.training import config
from jaxres.version import __version__

_SOURCE = "a hub id, a checkpoint file or folder, or a run folder"
_DATA = "class/image folders, images/ and masks/, a folder with train and val, a list file, a CSV, or tfds:NAME[:SPLIT]"
_PATHS = """
A PATH looks like stem/conv/kernel, stage3/block0 or head, and selects all below it. * matches within a
segment, ** across segments, and re: starts a regular expression. `jaxres inspect SOURCE` lists the parts.
"""
_RETRAINING = """
The defaults shown are finetune's. Here the whole model is the teacher, with --distill 0.9 --temperature 4, no label
smoothing and a higher rate. docs/pruning.md lists them all.
"""
_COMMANDS = {
    "demo": ("fine-tune ResNet-18 on handwritten digits, as a first run", ""),
    "finetune": (
        "give a model a new head and train it; the same command again resumes",
        "flowers/ --from timm/resnet18.a1_in1k --out runs/flowers",
    ),
    "train": (
        "train a network from scratch, with the same options",
        "train.txt --val val.txt --model resnet18 --out runs/r18",
    ),
    "evaluate": ("score a model on labelled images", "runs/flowers flowers/val"),
    "predict": ("name the class of each image, or write its mask", "runs/flowers rose.jpg more-photos/"),
    "inspect": ("show what a checkpoint holds", "timm/resnet50.a1_in1k"),
    "diff": ("show what differs between two checkpoints", "timm/resnet18.a1_in1k runs/flowers"),
    "convert": (
        "save any checkpoint as a jaxres folder, safetensors or ONNX",
        "microsoft/resnet-50 models/resnet50",
    ),
    "prune": (
        "cut channels from any network, and with --data retrain it",
        "runs/flowers --macs 0.5 --data flowers/ --out runs/small",
    ),
    "split": (
        "find groups of classes, and cut the upper layers into a branch for each",
        "runs/cifar cifar10/ --groups 1-2-2 --out runs/tree",
    ),
    "report": ("write a run's HTML page again, or that of a run in progress", "runs/flowers"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status: 2 for a mistake that is the user's to fix."""
    try:
        name, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        as_json, quiet = arguments.pop("json", False), arguments.pop("quiet", False)
        with _without_collecting(whole_process=argv is None):
            from jaxres import backends
            from jaxres.cli import commands

        takes_steps = name in ("demo", "finetune", "train", "split", "evaluate")
        if takes_steps or (name == "prune" and arguments.get("data")):
            backends.prepare_process()
        _silence_orbax()
        with console.quiet(quiet), _stdout_to_stderr():
            result, text = getattr(commands, name)(**arguments)
        sys.stdout.writelines(
            _json(result) if as_json else map(_line, [text] if isinstance(text, str) else text)
        )
        sys.stdout.flush()
    except JaxresError as error:
        print(console.printable(f"jaxres: {error}"), file=sys.stderr, flush=True)
        if isinstance(error, HostLostError):
            os._exit(2)  # At a normal exit, JAX would wait for the lost host and then abort.
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    if argv and argv[0] in _COMMANDS:
        return argv[0], vars(_command_parser(argv[0]).parse_intermixed_args(argv[1:]))
    if argv and not argv[0].startswith("-"):
        raise JaxresError(
            f"Unknown command '{argv[0]}'.{suggestion(argv[0], _COMMANDS)} See `jaxres --help`."
        )
    listed = "\n".join(f"  {name:10}{summary}" for name, (summary, _) in _COMMANDS.items())
    parser = flags.Parser(
        prog="jaxres",
        usage="jaxres COMMAND ...",
        description=f"Take a pretrained ResNet, change it, and train on from it.\n\ncommands:\n{listed}",
        epilog="`jaxres COMMAND --help` gives a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"jaxres {__version__}")
    parser.parse_args(argv or ["--help"])
    raise JaxresError("Name a command. See `jaxres --help`.")


def _command_parser(name: str) -> argparse.ArgumentParser:
    summary, example = _COMMANDS[name]
    description = f"{summary[0].upper()}{summary[1:]}.\n\n  jaxres {name} {example}"
    parser = flags.Parser(
        prog=f"jaxres {name}",
        description=description,
        epilog=_PATHS * (name in ("finetune", "train", "prune", "split"))
        + _RETRAINING * (name in ("prune", "split")),
    )
    add = parser.add_argument
    if name == "demo":
        add("--out", metavar="DIR", default="runs/demo", help="the run's folder (default: runs/demo)")
    elif name == "report":
        add("run", metavar="RUN", help="the run's folder")
        add("--out", metavar="FILE", help="where to write the page (default: RUN/report.html)")
        add("--data", metavar="DATA", help="score the best model on this, in place of the validation set")
        flags.add(parser, Layout)
    elif name in ("finetune", "train"):
        parser.usage = f"{flags.USAGES[name]} [options]"
        add("data", metavar="DATA", nargs="?", default=None, help=_DATA)
        shown = f"{_SOURCE} (default: {config.DEFAULT_SOURCE})" if name == "finetune" else argparse.SUPPRESS
        add("--from", dest="source", metavar="SOURCE", help=shown)
        add("--out", metavar="DIR", help="the run's folder")
        add("--config", metavar="FILE", help="YAML or JSON with any of these options; flags win")
        for group in config.GROUPS:
            flags.add(parser, group, config.PYTHON_ONLY)
    else:
        add("source", metavar="SOURCE", help=_SOURCE)
    if name == "prune":
        parser.usage = (
            "jaxres prune SOURCE --out DIR (--keep FRACTION | --macs FRACTION) [--data DATA] [options]"
        )
        add("--out", metavar="DIR", required=True, help="the folder of the new model, or of its run")
        add("--data", metavar="DATA", help="score, mend and retrain on this; --epochs 0 only mends")
        flags.add(parser, Pruning)
    elif name == "split":
        parser.usage = "jaxres split SOURCE DATA --groups 1-2-2 --out DIR [options]"
        add("data", metavar="DATA", nargs="?", default=None, help=_DATA)
        add("--out", metavar="DIR", required=True, help="the run's folder")
        flags.add(parser, Splitting)
    if name in ("prune", "split"):
        add("--config", metavar="FILE", help="YAML or JSON with any of these options; flags win")
        for group in config.GROUPS[1:]:
            flags.add(parser, group, config.PYTHON_ONLY)
    elif name == "evaluate":
        add("data", metavar="DATA", help=_DATA)
        flags.add(parser, Layout)
    elif name == "predict":
        add("images", metavar="IMAGE_OR_FOLDER", nargs="+", help="folders are searched to any depth")
        flags.add(parser, Predicting)
    elif name == "inspect":
        add("--tensors", action="store_true", help="list every tensor")
    elif name == "diff":
        add("other", metavar="SOURCE", help="the checkpoint to compare it with")
    elif name == "convert":
        add("out", metavar="OUT", help="a new folder, a .safetensors file or an .onnx file")
    if name in ("demo", "convert", "report"):
        add("--overwrite", action="store_true", help="replace the file, or what jaxres wrote in the folder")
    if name in ("evaluate", "predict"):
        flags.add(parser, Inference)
    if name not in ("demo", "report"):
        flags.add(parser, Hints)
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--quiet", action="store_true", help="print no progress or notices")
    return parser


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Standard output is for the result alone, but JAX's transport between hosts prints there."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


@contextlib.contextmanager
def _without_collecting(whole_process: bool) -> Iterator[None]:
    """Imports make many objects and no garbage. Searching them, now, later and at exit, takes most of a second."""
    if whole_process:
        gc.disable()
        atexit.register(gc.freeze)
    yield
    if whole_process:
        gc.freeze()
        gc.enable()


def _silence_orbax() -> None:
    """A failed write is reported once, as ours. Orbax would also print a traceback for every array."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    hook = sys.unraisablehook
    sys.unraisablehook = lambda event: None if "Event loop is closed" in str(event.exc_value) else hook(event)


def _line(text: str) -> str:
    return console.printable(text) + "\n"


def _json(result: dict[str, Any]) -> Iterator[str]:
    """The result in pieces. A value that is an iterator is a list too long to hold in memory."""
    for place, (key, value) in enumerate(result.items()):
        yield f"{', ' if place else '{'}{json.dumps(key)}: "
        if isinstance(value, Iterator):
            yield "["
            yield from (", " * bool(index) + json.dumps(_finite(item)) for index, item in enumerate(value))
            yield "]"
        else:
            yield json.dumps(_finite(value))
    yield "}\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

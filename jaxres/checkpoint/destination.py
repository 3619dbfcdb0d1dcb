"""Writing into a folder that may already hold something."""

from collections.abc import Collection

from jaxres import files
from jaxres.checkpoint import claim, manifest, model_folder, run_folder
from jaxres.errors import JaxresError, some
from jaxres.model import Model

INCOMING = ".incoming"
"""Holds a whole copy of a new model while it replaces an old one."""
SURGERY, PHASES = "surgery.json", "phases"
PICTURES = ("widths.png", "weights.png", "classes.png", "assignments.png")
"""What pruning and splitting add to a folder: their figures, the runs before the last, and these."""


def check(folder: files.Path, names: Collection[str], overwrite: bool) -> None:
    """Refuses a folder that is not empty, unless `overwrite`; even then, if others' files have `names`."""
    real = files.Path(files.real(folder))
    for part in (real, real.parent, real.parent.parent):
        if part.name in run_folder.NAMES and run_folder.RunFolder(part.parent).exists():
            raise JaxresError(f"{folder} is a part of the run {part.parent}. Choose a folder of its own.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise JaxresError(f"{folder} is a file. Choose a folder to write to.")
    present = [child.name for child in files.children(folder) if not _holds_phases(child)]
    run, model = run_folder.RunFolder(folder).exists(), model_folder.holds_model(folder)
    incoming = model_folder.holds_model(folder / INCOMING)
    if (present or incoming) and not overwrite:
        what = "a run" if run else "a model" if model or incoming else f"other files ({some(present, 3)})"
        raise JaxresError(
            f"{folder} already holds {what}. Choose another folder, or pass --overwrite (overwrite=True), "
            "which removes only what jaxres wrote."
        )
    ours = (*run_folder.NAMES * run, *(model_folder.MANIFEST, *model_folder.ITEMS) * model)
    ours += (SURGERY, *PICTURES) * manifest.is_ours(folder / SURGERY)
    if taken := [name for name in present if name in names and name not in ours]:
        raise JaxresError(
            f"{folder} holds {some(taken)}, which jaxres did not write and would have to replace. "
            "Move that away, or choose another folder."
        )


def _holds_phases(path: files.Path) -> bool:
    return path.name == PHASES and path.is_dir() and all(child.is_dir() for child in files.children(path))


def clear(folder: files.Path) -> None:
    """Removes the run or the model that jaxres wrote into a folder."""
    if manifest.is_ours(folder / SURGERY):
        for name in (*PICTURES, SURGERY):
            files.remove(folder / name)
    if run_folder.RunFolder(folder).exists():
        run_folder.RunFolder(folder).remove()
    if model_folder.holds_model(folder):
        model_folder.remove(folder)


def save(model: Model, folder: files.Path, overwrite: bool) -> None:
    """Saves a model. What it replaces is removed only once a whole copy of the new one is on disk."""
    names = (model_folder.MANIFEST, *model_folder.ITEMS)
    check(folder, names, overwrite)
    with claim.claim(folder), files.writing(folder):
        check(folder, names, overwrite)
        replacing = model_folder.holds_model(folder) or manifest.is_ours(folder / run_folder.MANIFEST)
        target = folder / INCOMING if replacing else folder
        try:
            model_folder.remove(folder / INCOMING)
            model_folder.write(model, target)
        except BaseException:
            model_folder.remove(target)
            raise
        if replacing:
            clear(folder)
            model_folder.write(model, folder)
            model_folder.remove(folder / INCOMING)


def open_model(folder: files.Path) -> model_folder.Saved | None:
    """The model of a model folder, a run folder, or a run's `best` or `last`; None for any other folder."""
    if folder.name in ("best", "last") and run_folder.RunFolder(folder.parent).exists():
        return run_folder.RunFolder(folder.parent).open_model(folder.name)
    try:
        if model_folder.holds_model(folder):
            return model_folder.open_folder(folder)
        if run_folder.RunFolder(folder).exists():
            return run_folder.RunFolder(folder).open_model()
    except JaxresError:
        if not model_folder.holds_model(folder / INCOMING):
            raise
    return (
        model_folder.open_folder(folder / INCOMING) if model_folder.holds_model(folder / INCOMING) else None
    )

"""A run's HTML page."""

import base64
from typing import Any

from jaxres import console, files, settings
from jaxres.checkpoint import destination, manifest, run_folder
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.errors import JaxresError, brief
from jaxres.reporting import review
from jaxres.settings import Layout
from jaxres.workflows import scoring


def report(
    run: files.Location,
    *,
    out: files.Location | None = None,
    data: Any = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> str:
    """Writes a run's page, which needs no other file, and returns its path.

    Args:
        run: the run's folder. Of a run in progress, the page shows the curves so far.
        out: where to write it; by default `report.html` in the run, which is always replaced.
        data: score the best model on this for the page, in place of the validation set.
        overwrite: replace the file `out`.
        quiet: print no progress or notices.
        **options: how to read `data`, such as `root`.
    """
    settings.refuse_unknown(options, Layout)
    folder = RunFolder(files.locate(getattr(run, "out", run)))
    if not folder.exists():
        raise JaxresError(f"{folder.path} holds no run. Name the --out folder of finetune or train.")
    page = files.locate(out) if out else folder.path / run_folder.REPORT
    files.refuse_existing(page, overwrite or files.real(page) == files.real(folder.path / run_folder.REPORT))
    stored = folder.path / run_folder.REVIEW
    with console.quiet(quiet):
        if data is not None:
            _write(folder, review.of(*scoring.score(folder.path, data, options)), page)
        else:
            _write(folder, manifest.read(stored)["review"] if stored.exists() else None, page)
    return str(page)


def conclude(folder: RunFolder, reviewed: dict[str, Any]) -> None:
    """Stores the review of a finished run, and writes its page."""
    manifest.write(folder.path / run_folder.REVIEW, {"review": reviewed})
    _write(folder, reviewed, folder.path / run_folder.REPORT)
    console.say(f"The report is {folder.path / run_folder.REPORT}.")


def add_surgery(path: files.Path, facts: dict[str, Any]) -> None:
    """Stores what pruning or splitting changed beside its model, with its pictures, and on the run's page."""
    from jaxres.reporting import plots

    manifest.write(path / destination.SURGERY, {"surgery": facts})
    pictures = {
        "widths": plots.widths(*zip(*facts["widths"].values(), strict=True)),
        **facts.get("pictures", {}),
    }
    with files.writing(path):
        for name, png in pictures.items():
            (path / f"{name}.png").write_bytes(base64.b64decode(png))
    if RunFolder(path).exists() and (path / run_folder.REPORT).exists():
        report(path)


def _write(folder: RunFolder, reviewed: dict[str, Any] | None, path: files.Path) -> None:
    from jaxres.reporting import page  # It imports matplotlib.

    about, records = folder.about(), folder.so_far()
    stored = folder.path / destination.SURGERY
    surgery = manifest.read(stored)["surgery"] if manifest.is_ours(stored) else None
    try:
        text = page.render(files.Path(files.real(folder.path)).name, about, records, reviewed, surgery)
    except (LookupError, TypeError, ValueError) as error:
        raise JaxresError(
            f"The records of {folder.path} are not as jaxres writes them ({brief(error)}). Copy them again."
        ) from error
    with files.replacing(path) as whole:
        whole.write_bytes(text.encode(errors="backslashreplace"))

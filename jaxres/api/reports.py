"""A run's HTML page."""

from typing import Any

from jaxres import console, files, settings
from jaxres.api import collisions, scoring
from jaxres.checkpoint import run_folder
from jaxres.checkpoint.run_folder import RunFolder
from jaxres.errors import JaxresError
from jaxres.reporting import review
from jaxres.settings import DataOptions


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
    settings.refuse_unknown(options, DataOptions)
    folder = RunFolder(files.locate(getattr(run, "out", run)))
    if not folder.exists():
        raise JaxresError(f"{folder.path} holds no run. Name the --out folder of finetune or train.")
    page = files.locate(out) if out else folder.path / run_folder.REPORT
    collisions.refuse([("--out", page)], [folder.path, data])
    files.refuse_existing(page, overwrite or files.real(page) == files.real(folder.path / run_folder.REPORT))
    with console.quiet(quiet):
        reviewed = (
            review.stored(folder) if data is None else review.of(*scoring.score(folder.path, data, options))
        )
        review.write_page(folder, reviewed, page)
    return str(page)

"""Finding what a restore left unexplained, and the rule that would explain it."""

import collections
import shlex
from collections.abc import Collection, Mapping

from jaxres import paths
from jaxres.errors import some
from jaxres.surgery.report import TAKEN, RestoreError, RestoreReport

Shapes = Mapping[str, tuple[int, ...]]


def refuse_gaps(report: RestoreReport, target: Shapes, unused: Shapes, strict: bool) -> None:
    """Raises if nothing was restored or, when `strict`, if a gap is left.

    An unused source tensor is a gap only inside a part that the target has: a ResNet-34's third block
    is one when the target is a ResNet-18, and a head is none when the target is a backbone.

    Args:
        report: the restore's account.
        target: the shape of every target path.
        unused: the shape of every unused source tensor, by its path after renaming.
        strict: whether gaps are errors.
    """
    parts = {path.split("/")[0] for path in target}
    stray = [path for path in unused if path.split("/")[0] in parts]
    missing, clashes = report["missing"], report["shape clash"]
    nothing = not any(report.counts[status] for status in TAKEN)
    if not nothing and not (strict and (missing or clashes or stray)):
        return

    everything = [*target, *unused]
    problems = ["Nothing was restored." if nothing else "The restore is incomplete."]
    if missing:
        lacking = some(paths.summarize(missing, everything))
        problems.append(f"The source lacks {lacking} ({len(missing)} tensors).")
    if clashes:
        shown = [
            f"{path} ({row.detail})" for row, path in report.paths().items() if row.status == "shape clash"
        ]
        problems.append(f"Shapes differ at {some(shown, 3)}.")
    if left := list(unused) if missing else stray:
        problems.append(f"The target has no place for {some(paths.summarize(left, everything))}.")

    if renames := _guess_renames({path: target[path] for path in missing}, unused, everything):
        fix = f"The shapes fit under other names: add {as_option(renames)}."
    elif nothing:
        fix = "Compare the names with `jaxres inspect --tensors`, and add rename rules or remove skip rules."
    else:
        skips = paths.summarize([*missing, *clashes, *stray], everything)
        fix = (
            f"If that is intended, add skip={skips!r} (--skip {shlex.join(skips)}), or pass"
            if len(skips) <= 16
            else "If that is intended, add skip rules for those paths, or pass"
        ) + " strict=False (--no-strict) to take whatever matches in name and shape."
    raise RestoreError(" ".join(problems), report, fix)


def as_option(rules: Mapping[str, str]) -> str:
    """Rename rules as a keyword and as a flag."""
    return f"rename={dict(rules)!r} (--rename {shlex.join(f'{old}={new}' for old, new in rules.items())})"


def rules_for(pairs: Mapping[str, str], source: Collection[str], target: Collection[str]) -> dict[str, str]:
    """Rules that give each of the source's keys the target's: one for a whole layer, where its leaves agree."""
    old_paths, new_paths, rules = paths.paths_of(source), paths.paths_of(target), dict[str, str]()
    for old, new in ((old_paths[old], new_paths[new]) for old, new in pairs.items()):
        (old_layer, _, old_leaf), (new_layer, _, new_leaf) = old.rpartition("/"), new.rpartition("/")
        rules |= {old_layer: new_layer} if old_leaf == new_leaf and old_layer else {old: new}
    return {old: new for old, new in rules.items() if old != new}


def _guess_renames(missing: Shapes, unused: Shapes, everything: list[str]) -> dict[str, str]:
    """Prefix replacements that turn unused tensors into missing ones of the same shape.

    There are none unless each is the only one of its reach, and together they fill all that could be filled.
    """
    by_end = collections.defaultdict(list)
    for path, shape in unused.items():
        by_end[path.rpartition("/")[2], shape].append(path)
    pairs: dict[tuple[str, str], set[tuple[str, str]]] = collections.defaultdict(set)
    for path, shape in missing.items():
        for other in by_end[path.rpartition("/")[2], shape][:200]:
            old, new = other.split("/"), path.split("/")
            while old and new and old[-1] == new[-1]:
                del old[-1], new[-1]
            pairs["/".join(old), "/".join(new)].add((other, path))

    sizes = collections.Counter(prefix for path in everything for prefix in paths.prefixes(path))
    rules: dict[str, str] = {}
    used: set[str] = set()
    ranked = sorted(pairs.items(), key=lambda item: -len(item[1]))[:200]
    for (old_prefix, new_prefix), matched in ranked:
        names = {name for pair in matched for name in pair}
        # A rule must account for most of what it moves or of what it fills, or it is a coincidence.
        smaller = min(sizes[old_prefix] or len(unused), sizes[new_prefix] or len(missing))
        if 2 * len(matched) <= smaller or names & used:
            continue
        rivals = (
            {name for pair in other for name in pair} for _, other in ranked if len(other) == len(matched)
        )
        if any(rival != names and rival & names and not rival & used for rival in rivals):
            return {}
        rules |= {old_prefix: new_prefix} if old_prefix else {"**": f"{new_prefix}/**"}
        used |= names
    left = {shape for path, shape in unused.items() if path not in used}
    return {} if any(shape in left for path, shape in missing.items() if path not in used) else rules

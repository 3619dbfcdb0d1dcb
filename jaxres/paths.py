"""The path language, which selects variables for restore, rename, freeze, learning rate and weight decay.

A *key* names one leaf of a tree, such as `params/stage3/block0/conv1/kernel`. Its *path* is the key
without the Flax collection. Patterns are written against paths, so they select in every collection,
unless they start with a collection's name.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from jaxres.errors import JaxresError, some, suggestion

T = TypeVar("T")
Patterns = str | Iterable[str]

_COLLECTIONS = ("params/", "batch_stats/")


def natural_order(path: str) -> list[Any]:
    """A sort key under which `block10` comes after `block9`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", path))]


def paths_of(keys: Collection[str]) -> dict[str, str]:
    """Maps each key to its path. In a tree without Flax collections the two are equal."""
    collected = any(key.startswith(_COLLECTIONS) for key in keys)
    return {key: key.split("/", 1)[-1] if collected else key for key in keys}


def prefixes(path: str) -> list[str]:
    """`a/b/c` gives `a`, `a/b` and `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[: i + 1]) for i in range(len(parts))]


def select(patterns: Patterns, keys: Collection[str], purpose: str = "pattern") -> list[str]:
    """The keys that any pattern matches, in their given order.

    Raises:
        JaxresError: if a pattern matches nothing. `purpose` names the option in the message.
    """
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        chosen.update(_matches(pattern, keys, purpose))
    return [key for key in keys if key in chosen]


def assign(rules: Mapping[str, T], keys: Collection[str], purpose: str) -> dict[str, T]:
    """Gives each matched key the value of the last rule that matches it."""
    return {key: value for pattern, value in rules.items() for key in _matches(pattern, keys, purpose)}


def rename(rules: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    r"""Maps each key to its new name.

    A rule replaces the part of the path that it matches. What its wildcards or groups captured fills the
    `*`, `**` or `\1` of the replacement. Rules apply in order, each only to keys whose original name it
    matches, so one rule can change a prefix and another the leaf, and `{a: b, b: a}` swaps. Of two rules for
    the same part, the later wins.
    """
    paths = paths_of(keys)
    renamed = {key: key for key in keys}
    for pattern, replacement in rules.items():
        regex, template = _compile(pattern), _template(replacement)
        for key, offset in _matches(pattern, keys, "rename rule").items():
            name = renamed[key] if regex.search(renamed[key][offset:]) else key
            try:
                rest = regex.sub(template, name[offset:], count=1)
            except (re.error, IndexError) as error:
                raise JaxresError(
                    f"The rename rule '{pattern}={replacement}' has a bad replacement ({error}). Use one "
                    r"*, ** or \N for each part that the left side captures."
                ) from error
            if not rest.strip("/"):
                raise JaxresError(f"The rule '{pattern}={replacement}' leaves {paths[key]} without a name.")
            renamed[key] = name[:offset] + re.sub("/+", "/", rest).strip("/")
    owners: dict[str, str] = {}
    for key, name in renamed.items():
        if owners.setdefault(name, key) != key:
            raise JaxresError(
                f"After renaming, both {owners[name]} and {key} are called {name}. "
                "Narrow the rule, or rename the other one too."
            )
    return renamed


def summarize(chosen: Iterable[str], everything: Iterable[str]) -> list[str]:
    """The fewest prefixes that cover the chosen paths and no other path of `everything`."""
    chosen = set(chosen)
    blocked = {prefix for path in everything if path not in chosen for prefix in prefixes(path)}
    cover = {next((p for p in prefixes(path) if p not in blocked), path) for path in chosen}
    return sorted(cover, key=natural_order)


def matching(pattern: str, keys: Collection[str]) -> dict[str, int]:
    """Maps each matched key, if any, to where the text that the pattern was tried on starts in it."""
    regex, paths = _compile(pattern), paths_of(keys)
    collections = {key.split("/")[0] for key, path in paths.items() if key != path}
    whole = pattern.removeprefix("re:").lstrip("^/").split("/")[0] in collections
    offsets = {key: 0 if whole else len(key) - len(path) for key, path in paths.items()}
    return {key: offset for key, offset in offsets.items() if regex.search(key[offset:])}


def _matches(pattern: str, keys: Collection[str], purpose: str) -> dict[str, int]:
    found = matching(pattern, keys)
    if not found:
        raise JaxresError(
            f"The {purpose} '{pattern}' matches nothing.{_advice(pattern, paths_of(keys).values())}"
        )
    return found


def _compile(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern[3:])
        except re.error as error:
            raise JaxresError(f"'{pattern}' is not a regular expression: {error}. Correct it.") from error
    # `**/` also stands for no segment at all, so that `**/head` selects a top-level `head`.
    wildcards = {"**/": "(?:(.*)/)?", "**": "(.*)", "*": "([^/]*)"}
    parts = re.split(r"((?:^|(?<=/))\*\*/|\*\*|\*)", pattern.strip("/"))
    return re.compile("^" + "".join(wildcards.get(part) or re.escape(part) for part in parts) + "(?=/|$)")


def _template(replacement: str) -> str:
    groups = iter(range(1, len(replacement) + 1))
    return re.sub(r"\*\*?", lambda _: rf"\g<{next(groups)}>", replacement)


def _advice(pattern: str, paths: Iterable[str]) -> str:
    known = {prefix for path in paths for prefix in prefixes(path)}
    if any(path.endswith("/" + pattern) for path in known):
        return f" Paths start at the top of the network. Did you mean '**/{pattern}'?"
    top = sorted((path for path in known if "/" not in path), key=natural_order)
    return f"{suggestion(pattern.removeprefix('re:'), known)} The top-level paths are {some(top, 10)}."

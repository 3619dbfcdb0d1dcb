"""Whether labels that differ only in letter case are one class."""

import collections
from collections.abc import Collection, Mapping

from jaxres.data import account
from jaxres.errors import JaxresError, some

_RARE = 20
"""A spelling is a slip if another is this many times as common."""
_YES_OR_NO = {"true", "false", "yes", "no"}


def classes(origin: str, counts: Mapping[str, int], known: Collection[str]) -> dict[str, str]:
    """Each name's class. `Cat` once among many `cat` is a slip, and `A` beside as many `a` is another letter.

    Args:
        origin: where the labels are.
        counts: how often each name occurs.
        known: the classes of the training data or of the model, which have settled the question.
    """
    spellings = collections.defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name.swapcase())):
        spellings[name.casefold()].append(name)
    settled = collections.Counter(name.casefold() for name in known)
    mixed = {folded: own for folded, own in spellings.items() if len(own) > 1 and settled[folded] < 2}

    def is_slip(name: str) -> bool:
        is_rare = _RARE * counts[name] <= counts[mixed[name.casefold()][0]] or counts[name] == 1 < len(name)
        return is_rare or name.casefold() in _YES_OR_NO or name.casefold() in settled

    common = [own for own in mixed.values() if not all(map(is_slip, own[1:]))]
    if words := [own for own in common if len(own[0]) > 1]:
        found = " and ".join(f"{name} ({counts[name]:,})" for name in words[0])
        raise JaxresError(
            f"{origin} has the labels {found}, which differ only in letter case. If they are one class, spell it one "
            "way; if not, give them different names."
        )
    if common:
        account.note(
            "Labels", f"letter case tells classes apart, as {' and '.join(common[0])} are both common"
        )
        mixed = {folded: own for folded, own in mixed.items() if len(own[0]) > 1}
    slips = {name: own[0] for own in mixed.values() for name in own[1:]}
    if slips:
        account.note(
            "Labels", some([f"{name} ({counts[name]:,}) is taken for {own}" for name, own in slips.items()])
        )
    return {name: slips.get(name, name) for name in counts}

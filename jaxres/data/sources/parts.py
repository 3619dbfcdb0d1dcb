"""What folders, files and cells call the train, val and test parts of a set."""

import re
from collections.abc import Collection

from jaxres.errors import JaxresError, some

SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "dev", "devel", "development"),
    "test": ("test", "testing"),
}
_HELD_BACK = ("eval", "evaluation", "holdout", "heldout")
"""These are the test part, unless another has that name."""
_PART_OF = {word: part for part, words in SPELLINGS.items() for word in words} | dict.fromkeys(
    _HELD_BACK, "held back"
)
_NAME = re.compile(rf"({'|'.join(_PART_OF)})(?:set|data|dataset|split|images|imgs)?")


def _meaning(name: str) -> str | None:
    match = _NAME.fullmatch(re.sub(r"[\s_-]+", "", name.casefold()))
    return _PART_OF[match[1]] if match else None


def is_named(name: str) -> bool:
    """Whether a name is that of a part, such as `Train`, `dev` or `test_set`."""
    return _meaning(name) is not None


def is_train(name: str) -> bool:
    """Whether it is that of the training part."""
    return _meaning(name) == "train"


def by_name(names: Collection[str], origin: str) -> dict[str, str]:
    """For each name that is a part's, "train", "val" or "test"."""
    found = {name: meaning for name in sorted(names) if (meaning := _meaning(name))}
    free = [part for part in ("test", "val") if part not in found.values()]
    if "held back" in found.values() and not free:
        raise JaxresError(
            f"{origin} has more parts than train, val and test: {some(list(found))}. "
            "Give two of them one name, or leave one out."
        )
    return {name: free[0] if meaning == "held back" else meaning for name, meaning in found.items()}


def spoken_of(name: str) -> set[str]:
    """The parts that the words of a longer name speak of, as `seg_train` and `test2017` do."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return {meaning for word in [name, *words] if (meaning := _meaning(word))}

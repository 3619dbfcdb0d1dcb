"""Deciding which class each value of a set's masks is. No pixel is ignored on a guess."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxres.data import account
from jaxres.data.mask_reader import IGNORE
from jaxres.data.sources.classified import are_indices
from jaxres.data.sources.mask_files import MaskFile, Reading
from jaxres.data.sources.mask_survey import Survey, Values
from jaxres.errors import JaxresError, some, suggestion
from jaxres.formats.class_file import ClassFile
from jaxres.surgery import classes as class_names

UNKNOWN = -1
_Names = dict[int, str]
"""The class of each value. One that is not there is ignored."""
_BACKGROUND = "background"
IGNORED = "ignore"
_NOTHING = r"_*(background|bg|void|ignored?|un(label+ed|known)|none|other|boundary|border)_*"
_MODEL = "the model"
_COLOUR = r"#[0-9a-fA-F]{6}"
_VISIBLE_STEP = 20
"""Grey levels that are this far apart were chosen to be seen, so 255 is one of them."""
_LEAST_STEP = 8
_VOC_CLASSES = 21


@dataclasses.dataclass(frozen=True)
class Legend:
    """What the values of masks mean.

    Attributes:
        places: the index in `classes` of each value, or IGNORE.
    """

    reading: Reading
    classes: list[str]
    places: Mapping[int, int]

    def applied(self, file: MaskFile, name: str) -> np.ndarray:
        """The class of each pixel, as uint8."""
        is_small = file.stored.dtype == np.uint8
        found = self._looked_up(file.values(np.arange(256) if is_small else file.stored, self.reading))
        found = found[file.stored] if is_small else found
        if (found == UNKNOWN).any():
            value = shown(int(file.values(file.stored[found == UNKNOWN], self.reading).max()), self.reading)
            raise JaxresError(
                f"The mask {name} has the value {value}, which is none of the {len(self.classes)} classes. Add it "
                f"to classes.txt, or pass {_flag(value)} if such pixels are unlabelled."
            )
        return found.astype(np.uint8)

    def _looked_up(self, values: np.ndarray) -> np.ndarray:
        known, places = self._sorted
        nearest = np.searchsorted(known[:-1], values)
        return np.where(known[nearest] == values, places[nearest], np.int16(UNKNOWN))

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        known, places = np.array(sorted(self.places.items())).T
        return known, places.astype(np.int16)


def shown(value: int, reading: Reading) -> str:
    """A value as a user writes it."""
    return f"#{value:06x}" if reading == "colours" else str(value)


def of(origin: str, survey: Survey, file: ClassFile | None, ignore: Sequence[str]) -> Legend:
    """The legend of masks whose classes are named in `file`, or else go by their values. The account shows it."""
    values = survey.values
    if survey.colours and file and file.colours and survey.colours.pixels.keys() <= {0, *file.colours}:
        values = survey.colours
    is_soft = values.are_soft(bool(survey.jpeg)) and not (file and set(file.numbers) - {0, 1, 255})
    if survey.jpeg and not is_soft:
        raise JaxresError(f"The mask {survey.jpeg} is a JPEG, which blurs classes. Export the masks as PNG.")
    if not is_soft and values.are_blended() and not (file and len(file.names) >= len(values.pixels) - 1):
        raise JaxresError(
            f"The masks of {origin} have {len(values.pixels):,} values, of which most lie only along edges, so their "
            "classes were blended. Export them without smoothing, and resize them only by nearest neighbour."
        )
    ignored = _ignored_values(ignore, values.reading, survey.palette)
    used = ({0, 255} if is_soft else set(values.pixels)) - ignored
    if values.reading != "colours":
        _refuse_two_foregrounds(origin, values, used, file)

    if file is None:
        names = _by_value(origin, used, ignored, values.reading)
    elif values.reading == "colours":
        names = _of_colours(origin, used, file)
    else:
        _refuse_misplaced_black(origin, survey.palette, used, file)
        names = _of_numbers(origin, used, ignored, file)
    left_out = _ignored_names(ignore, list(names.values()))
    names = {value: name for value, name in names.items() if value not in ignored and name not in left_out}
    classes = list(dict.fromkeys(names.values()))
    if not 0 < len(classes) <= IGNORE:
        raise JaxresError(f"The masks of {origin} have {len(classes):,} classes. Give them from 2 to 255.")

    places = dict.fromkeys(
        [*values.pixels, *ignored, *([] if values.reading == "colours" else [255])], IGNORE
    )
    places |= {value: classes.index(name) for value, name in names.items()}
    if is_soft:
        places |= {value: places[0 if value < 128 else 255] for value in set(range(256)) - ignored}
    _note(values, names, places, file, is_soft)
    return Legend(values.reading, classes, places)


def of_known(origin: str, survey: Survey, classes: list[str], ignore: Sequence[str]) -> Legend:
    """The legend of masks without names of their own, for a model's classes."""
    file = ClassFile(_MODEL, tuple(classes))
    if all(re.fullmatch(_COLOUR, name) for name in classes):
        file = dataclasses.replace(file, colours=tuple(int(name[1:], 16) for name in classes))
    elif all(map(class_names.is_number, classes)) and not (
        are_indices(classes) and 255 in survey.values.pixels
    ):
        file = dataclasses.replace(file, numbers=tuple(map(int, classes)))
    found = of(origin, survey, file, ignore)
    if unknown := [name for name in found.classes if name not in classes]:
        raise JaxresError(
            f"The masks of {origin} have {some(unknown)}, which the model does not. Pass --ignore-label with its "
            "value if such pixels are unlabelled, or name the values in a classes.txt."
        )
    return renumbered(found, {name: classes.index(name) for name in found.classes}, classes)


def renumbered(legend: Legend, places: Mapping[str, int], classes: list[str]) -> Legend:
    """The same values under other class numbers."""
    new = {index: places.get(name, UNKNOWN) for index, name in enumerate(legend.classes)}
    return Legend(legend.reading, classes, {value: new.get(old, old) for value, old in legend.places.items()})


def _by_value(origin: str, used: set[int], ignored: set[int], reading: Reading) -> _Names:
    """Classes that nothing names."""
    if reading == "colours":
        is_voc = all(colour in _voc_colours(_VOC_CLASSES) for colour in used - {_voc_colour(IGNORE)})
        return {own: shown(own, reading) for own in sorted(used - {_voc_colour(IGNORE)} if is_voc else used)}
    if min(used, default=0) < 0:
        raise JaxresError(
            f"The masks of {origin} have the value {min(used)}. Pass --ignore-label={min(used)} if such pixels are "
            "unlabelled, or number the classes from 0."
        )
    if used in ({0, 255}, {0, 65535}):
        return {0: _BACKGROUND, max(used): "foreground"}
    if len(used) > 1 and (_least_step(used) >= _VISIBLE_STEP or max(used) > IGNORE):
        return {value: str(value) for value in sorted(used)}
    return {value: str(value) for value in range(max(used - {IGNORE}, default=0) + 1) if value not in ignored}


def _of_colours(origin: str, used: set[int], file: ClassFile) -> _Names:
    if file.colours:
        names = dict(zip(file.colours, file.names, strict=True))
        is_voc = set(names) <= set(_voc_colours(IGNORE))
        return _with_background(
            origin, names, used - {_voc_colour(IGNORE)} if is_voc else used, file, "colours"
        )
    numbers = file.numbers or range(len(file.names))
    voc = {_voc_colour(number): name for number, name in zip(numbers, file.names, strict=True)}
    if used <= {*voc, _voc_colour(IGNORE)}:
        return voc
    if len(used) == 2 and 0 in used and (len(file.names) == 1 or _starts_with_background(file, 2)):
        return dict(zip(sorted(used), (_BACKGROUND, *file.names)[-2:], strict=True))
    raise JaxresError(
        f"The masks of {origin} have the colours {some([shown(own, 'colours') for own in sorted(used)], 12)}, and "
        f"{file.origin} does not say which is which class. Put each name's colour after it in classes.txt, as in "
        f"`{file.names[-1]} {shown(max(used), 'colours')}`."
    )


def _of_numbers(origin: str, used: set[int], ignored: set[int], file: ClassFile) -> _Names:
    count, numbers = len(file.names), used - {IGNORE}
    if file.numbers:
        names = dict(sorted(zip(file.numbers, file.names, strict=True)))
        if re.fullmatch(_NOTHING, names.get(IGNORE, ""), re.IGNORECASE) and 0 in names and len(names) > 2:
            del names[IGNORE]
        elif used == {0, IGNORE} and names.keys() - {0} == {1}:
            names[IGNORE] = names.pop(1)
        elif used == {0, IGNORE} and IGNORE not in names:
            raise _black_and_white(origin, file)
        is_level = IGNORE not in file.numbers and len(used) > 1 and _least_step(used) >= _VISIBLE_STEP
        return _with_background(origin, names, used if is_level else numbers, file, "numbers")
    if count == 1 and len(used) == 2 and 0 in used:
        return {0: _BACKGROUND, max(used): file.names[0]}
    if len(used) == count > 1 and max(used) >= count and _least_step(used) >= _LEAST_STEP:
        return dict(zip(sorted(used), file.names, strict=True))
    if used == {0, IGNORE}:
        raise _black_and_white(origin, file)
    if count == 1 and numbers == {0, 1}:
        return {0: _BACKGROUND, 1: file.names[0]}

    highest, has_background = max(numbers, default=0), _starts_with_background(file)
    if min(numbers, default=0) >= 0 and highest < count:
        _refuse_title(file, numbers)
        if 0 in numbers or not numbers or has_background or are_indices(list(file.names)):
            return dict(enumerate(file.names))
        problem = f"If no pixel is {file.names[0]}, number the lines of classes.txt from 0."
    elif highest == count and min(numbers) > 0 and (len(numbers) == count or 0 in ignored):
        return dict(enumerate(file.names, 1))
    elif highest == count and min(numbers) == 0:
        first = (
            ""
            if has_background
            else "If 0 is the background, add `background` as the first line of classes.txt. "
        )
        problem = f"{first}If one value marks unlabelled pixels, pass it, as in --ignore-label {count}."
    else:
        stray = min(numbers) if min(numbers) < 0 else highest
        problem = f"Pass {_flag(str(stray))} if that marks unlabelled pixels."
    raise JaxresError(
        f"The masks of {origin} have the values {_listed(used)}, and {file.origin} has {count} classes: "
        f"{some(file.names, 3)}. {problem} Or start each line of classes.txt with its value, as in `1 {file.names[0]}`."
    )


def _with_background(origin: str, names: _Names, used: set[int], file: ClassFile, reading: Reading) -> _Names:
    """A file that gives each class's value may leave out 0, or black."""
    if unknown := sorted(used - names.keys() - {0}):
        raise JaxresError(
            f"The masks of {origin} have {some([shown(value, reading) for value in unknown])}, which {file.origin} "
            f"does not name. Add it to classes.txt, or pass {_flag(shown(unknown[0], reading))} if such pixels are "
            "unlabelled."
        )
    return {0: _BACKGROUND} | names if 0 in used and 0 not in names else names


def _refuse_misplaced_black(origin: str, palette: Mapping[int, int], used: set[int], file: ClassFile) -> None:
    """A program that makes a palette from a picture orders it as it likes, often with black last."""
    black = [number for number in sorted(used - {IGNORE}) if palette.get(number) == 0]
    if black and palette.get(0) and not file.numbers and _starts_with_background(file):
        raise JaxresError(
            f"In the palette of the masks of {origin}, 0 is {shown(palette[0], 'colours')} and black is {black[0]}, "
            f"so either could be {file.names[0]}. In classes.txt, give each name its colour, as in "
            f"`{file.names[0]} #000000`, or its number, as in `0 {file.names[0]}`."
        )


def _refuse_title(file: ClassFile, numbers: set[int]) -> None:
    """Refuses a first line that is unlike the others, if the masks' values fit the names without it."""
    spare = len(file.names) - len(numbers)
    if file.origin == _MODEL or not 0 < spare <= 3 or len(numbers) < 2 or numbers != set(range(len(numbers))):
        return
    is_longest = len(file.names[0].split()) > max(len(name.split()) for name in file.names[spare:])
    if not _starts_with_background(file) and (is_longest or file.names[spare].casefold() == _BACKGROUND):
        raise JaxresError(
            f"{file.origin} has {len(file.names)} lines for the {len(numbers)} values of the masks. If "
            f"'{file.names[0]}' is a title, remove it. If it is a class, start each line with its value, from 0."
        )


def _black_and_white(origin: str, file: ClassFile) -> JaxresError:
    return JaxresError(
        f"The masks of {origin} have only 0 and 255, and {file.origin} has {len(file.names)} classes. Name the two "
        "in classes.txt, or pass --ignore-label 255 if white pixels are unlabelled."
    )


def _refuse_two_foregrounds(origin: str, values: Values, used: set[int], file: ClassFile | None) -> None:
    if used == {0, 1, IGNORE} and 1 not in values.beside_255 and not (file and IGNORE in file.numbers):
        raise JaxresError(
            f"Some masks of {origin} have 1 and others 255, but none has both. If both are the foreground, save all "
            "in one way. If 255 marks unlabelled pixels, pass --ignore-label 255."
        )


def _ignored_values(ignore: Sequence[str], reading: Reading, palette: Mapping[int, int]) -> set[int]:
    colours = {int(text[1:], 16) for text in ignore if re.fullmatch(_COLOUR, text)}
    numbers = {int(text) for text in ignore if re.fullmatch(r"-?\d+", text)}
    if reading == "colours":
        return colours | ({0} & numbers)
    return numbers | {number for number, colour in palette.items() if colour in colours}


def _ignored_names(ignore: Sequence[str], classes: list[str]) -> set[str]:
    named = [text for text in ignore if not re.fullmatch(rf"-?\d+|{_COLOUR}", text)]
    found = class_names.find(named, classes)
    if unknown := [name for name in named if name not in found]:
        raise JaxresError(
            f"--ignore-label names no class '{unknown[0]}'.{suggestion(unknown[0], classes)} Give its value."
        )
    return {classes[place] for place in found.values()} | {
        name for name in classes if name.casefold() == IGNORED
    }


def _note(
    values: Values, names: _Names, places: Mapping[int, int], file: ClassFile | None, is_soft: bool
) -> None:
    meanings = [f"{shown(value, values.reading)} is {name}" for value, name in names.items()]
    if file is None and _BACKGROUND not in names.values():
        what = "colours" if values.reading == "colours" else "values"
        parts = [f"the classes are the {what} {some(list(names.values()), 8)}"]
    else:
        parts = [some(meanings, 4) + (f" (from {file.origin})" if file else "")]
    if file and file.titles:
        parts.append(f"'{file.titles[0]}' is a title")
    if is_soft:
        parts.append("the greys along their edges go to the nearer one")
    elif file and (absent := [name for value, name in names.items() if value not in values.pixels]):
        parts.append(f"no pixel is {some(absent, 3)}")
    if ignored := sorted(value for value in values.pixels if places[value] == IGNORE):
        share = sum(values.pixels[value] for value in ignored) / values.pixels.total()
        parts.append(
            f"{some([shown(value, values.reading) for value in ignored])} is ignored, {share:.1%} of the pixels"
        )
    account.note("Masks", "; ".join(parts))


def _starts_with_background(file: ClassFile, count: int | None = None) -> bool:
    return count in (None, len(file.names)) and bool(re.fullmatch(_NOTHING, file.names[0], re.IGNORECASE))


def _least_step(values: Collection[int]) -> int:
    return min(second - first for first, second in itertools.pairwise(sorted(values)))


def _listed(values: Collection[int]) -> str:
    numbers = sorted(values)
    is_run = len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{numbers[0]} to {numbers[-1]}" if is_run else some([str(number) for number in numbers], 14)


def _flag(value: str) -> str:
    return f"--ignore-label '{value}'" if value.startswith("#") else f"--ignore-label {value}"


def _voc_colour(number: int) -> int:
    """Pascal VOC deals a number's bits out to red, green and blue, from their highest bits down."""
    return sum((number >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def _voc_colours(count: int) -> list[int]:
    return [_voc_colour(number) for number in range(count)]

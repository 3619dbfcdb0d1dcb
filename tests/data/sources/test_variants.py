"""However a table or a list is saved, it gives the clean file's examples. A damaged one is refused."""

import dataclasses
import re

import pytest
from helpers.support import splits
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxres

STEMS = ["img_1", "img_2", "a b", "dög", "0005", "Zoe's", "x-7", "8"]
LABELS = [["cat", "dog"], ["0", "1", "2"], ["hot dog", "crème"], ["кошка", "猫"], ["(0, 10]", "(10, 20]"]]
TITLES = ["My animals", "Exported 2026-01-05", "# labels, by name", "Animals, checked; final"]
MANY = settings(max_examples=100, suppress_health_check=list(HealthCheck))


@dataclasses.dataclass
class Saved:
    """The rows that a file means, its lines, and how they become bytes."""

    rows: list[dict[str, str]]
    lines: list[str]
    data_lines: list[int]
    end: str
    encoding: str

    def read(self, root):
        (root / "list.txt").write_bytes(self.end.join(self.lines).encode(self.encoding))
        return sorted(
            (
                own.fetch(name).decode(),
                own.classes[label],
                part,
                "" if own.groups is None else own.groups[row],
            )
            for part, own in splits(root / "list.txt").items()
            for row, (name, label) in enumerate(zip(own.names, own.labels, strict=True))
        )

    def meant(self):
        return sorted(
            (row["path"], row["label"], row.get("split", ""), row.get("patient_id", "")) for row in self.rows
        )


@st.composite
def saved(draw):
    separator = draw(st.sampled_from([",", ";", "\t", "|", " "]))
    has_header, labels = draw(st.booleans()), draw(st.sampled_from(LABELS))
    columns = ["path", "label"]
    if separator != " ":
        extra = ["split", "patient_id", "note"] if has_header else ["split"]
        columns = draw(st.permutations(columns + draw(st.lists(st.sampled_from(extra), unique=True))))
    rows = [
        {
            "path": stem,
            "label": labels[index % len(labels)],
            "split": ("train", "test", "train", "val")[index % 4],
            "patient_id": f"p{index // 2}",
            "note": draw(st.sampled_from(["", "blurred", 'a 5" print', "dark, small; old"])),
        }
        for index, stem in enumerate(draw(st.permutations(STEMS)))
    ]
    rows = [{name: row[name] for name in columns} for row in rows]
    suffix = draw(st.sampled_from([".jpg", ".JPG"] + [""] * (separator != " ")))
    case, quote_all = draw(st.sampled_from([str, str.upper, str.title])), draw(st.booleans())
    joint = separator + draw(st.sampled_from(["", " "]))
    tail = draw(st.sampled_from(["", separator, separator * 2]))

    def line(cells):
        def quoted(cell):
            needed = separator != " " and (separator in cell or '"' in cell)
            return '"' + cell.replace('"', '""') + '"' if quote_all or needed else cell

        return joint.join(map(quoted, cells)) + tail

    lines = [title + tail for title in draw(st.lists(st.sampled_from(TITLES), max_size=2))]
    lines += [line(map(case, columns))] * has_header
    data_lines = []
    for row in rows:
        lines += draw(st.sampled_from([[], [], [], [""], [separator * len(columns)], ["  "]]))
        data_lines.append(len(lines))
        spelled = (
            row | {"path": row["path"] + suffix} | ({"split": case(row["split"])} if "split" in row else {})
        )
        lines.append(line(spelled.values()))
    lines += [""] * draw(st.integers(0, 2))
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    return Saved(rows, lines, data_lines, end, draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    for stem in STEMS:
        (folder / f"{stem}.jpg").write_text(stem)
    return folder


@MANY
@given(saved())
def test_every_variant_gives_the_clean_files_examples(root, file):
    assert file.read(root) == file.meant()


@MANY
@given(saved(), st.integers(0, len(STEMS) - 1), st.sampled_from(["path", "label", "split"]))
def test_an_empty_cell_is_refused_and_loses_no_row(root, file, row, column):
    column = column if column in file.rows[row] else "label"
    line, cell = file.lines[file.data_lines[row]], file.rows[row][column]
    emptied = re.sub(
        rf"(?<![\w.-]){re.escape(cell)}(\.jpg)?(?![\w.-])", "", line, count=1, flags=re.IGNORECASE
    )
    file.lines[file.data_lines[row]] = emptied
    assert emptied != line
    try:
        found = file.read(root)
    except jaxres.JaxresError:
        return
    # Above the data, a label without its path is a title.
    assert (row, column) == (0, "path")
    del file.rows[row]
    assert found == file.meant()

"""A poisoned row can decide which route its neighbours in a file take, so every route must read them alike."""

import numpy as np
import pandas as pd
import pytest

from paper_repro.data import reading, sheets
from paper_repro.data.files import read_data
from paper_repro.data.inputs import digests
from paper_repro.data.reading import Reading
from paper_repro.data.records import as_inputs
from paper_repro.data.spellings import Coded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
USUAL = ["", " ", "a", " é\u2003", "1.5", '"q"', ' " q "', '""', '5" disk', "\0", "\ufeffb", "\x1c\x85", '\t"t"', "#"]
ODD = ['"a,b"', '"a""b"', '"a" ', '"', '"a\nb"', '"\r\n"', "\r", "\n", ",", '"a"b', "w" * 2**17, "w" * (2**17 + 1)]


def outcome(path):
    try:
        sheet = sheets.read_sheet(path, lambda head: (0, ","))
    except ValueError as error:
        return str(error)
    return Coded(sheet.codes, sheet.cells)[:].tolist(), sheet.widths.tolist(), sheet.lines.tolist()


def test_blocks_that_are_cut_up_are_read_as_the_csv_module_reads_them(tmp_path, monkeypatch):
    rng, path, cut, plain = np.random.default_rng(0), tmp_path / "a.csv", [], sheets._plain_block

    def with_any_columns_varied(text, above, varied, separator):
        cut.append(plain(text, above, rng.random(len(varied)) < 0.3, separator))
        return cut[-1]

    for trial in range(400):
        cells = np.array(USUAL, object)[rng.integers(len(USUAL), size=(12, 1 + trial % 3))]
        for _ in range(trial // 3 % 3):
            cells[rng.integers(12), rng.integers(cells.shape[1])] = ODD[rng.integers(len(ODD))]
        end = ["\n", "\r\n"][trial % 2]
        path.write_bytes((end.join(map(",".join, [["h"] * cells.shape[1], *cells])) + end * (trial % 5 > 0)).encode())
        expected = outcome(path)
        with monkeypatch.context() as patch:
            patch.setattr(sheets, "HEAD", 1)
            patch.setattr(sheets, "BLOCK", int(rng.integers(1, 60)))
            patch.setattr(sheets, "_plain_block", with_any_columns_varied)
            found = outcome(path)
        assert found == expected or isinstance(found, str) and isinstance(expected, str)  # either of two faults
    assert 0.5 < np.mean([block is not None for block in cut]) < 0.95


def numbers_as_text(size):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=size) * 10.0 ** rng.integers(-9, 9, size)).tolist()
    texts = [rng.choice(["{!r}", "{:.3f}", "{:.0f}", "{:+.1f}", "{:.25E}", "{:09.2f}"]).format(each) for each in values]
    return np.where(rng.random(size) < 0.03, rng.choice(["", "NA", "1e999", "-0", "2020-01-01"], size), texts)


@pytest.mark.parametrize("decimal", [None, ".", ","])
@pytest.mark.parametrize("source", ["file", "object", "string[pyarrow]"])
def test_numbers_that_are_read_by_shape_are_those_read_one_by_one(source, decimal, tmp_path, monkeypatch):
    frame = pd.DataFrame(numbers_as_text(4000).reshape(-1, 2), columns=["a", "b"]).assign(town=["Oslo", "7"] * 1000)
    frame.assign(label=1).to_csv(path := tmp_path / "a.csv", index=False)
    how = Reading({"b": "number", "town": "mixed"}, decimal)
    monkeypatch.setattr(sheets, "BLOCK", 5000)

    def read():
        x = read_data(path, "train", (0, 1), None, how).x if source == "file" else as_inputs(frame.astype(source), how)
        return digests(x, exact=True).tolist(), x.layout()

    by_shape = read()
    monkeypatch.setattr(reading, "LONG", 10**9)
    assert read() == by_shape


def test_a_long_file_names_the_line_of_a_bad_cell(tmp_path):
    rows = [f"{i / 7},{i % 2}" for i in range(3000)]
    rows[2500] = '"1,234",0'
    (path := tmp_path / "a.csv").write_text("\n".join(["a,label", *rows]))
    with pytest.raises(ValueError, match="line 2502 has '1,234'"):
        read_data(path, "train", (0, 1))


def test_zero_needs_no_unit_in_a_long_column():
    layout = as_inputs(pd.DataFrame({"a": ["5%", "7%"]})).layout()
    later = pd.DataFrame({"a": ["0.0", "5%"] * 100}, dtype="string[pyarrow]")
    assert as_inputs(later, Reading(layout=layout)).data[:2, 0].tolist() == [0, 0.05]
    with pytest.raises(ValueError, match="row 1 has '0.5'"):
        as_inputs(later.replace("5%", "0.5"), Reading(layout=layout))

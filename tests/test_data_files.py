"""A table as people save it gives the values of a clean one, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from paper_repro import DPA, CertifiedClassifier
from paper_repro.data.files import TableFormat, read_data
from paper_repro.data.reading import Reading

CLEAN = pd.DataFrame({"income": [1200.5, -300, np.nan, 1234567], "town": ["Zürich", "Oslo", "Oslo", "Rome"]})


def write(path, incomes, towns=CLEAN.town, sep=",", more=""):
    frame = pd.DataFrame({"income": incomes, "town": towns, "label": ["yes", "no", "ｙｅｓ", "No"]})
    Path(path).write_text(frame.to_csv(index=False, sep=sep) + more, encoding="utf-8")
    return Path(path)


def read(path, decimal=None, wordy=(), **form):
    """The file's cells as plain values."""
    data = read_data(path, "train", ("no", "yes"), TableFormat(**form), Reading(dict.fromkeys(wordy, "mixed"), decimal))
    words = np.append(data.x.words, "")[data.x.codes.clip(-1)]
    return data._replace(
        x=pd.DataFrame(np.where(data.x.codes >= 0, words, data.x.data), columns=data.x.names).infer_objects()
    )


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize(
    "incomes",
    [
        ["1,200.5", "-300", "", "1,234,567"],
        ["1.200,5", "300-", "#DIV/0!", "1.234.567"],
        ["1\xa0200,5", "−300", "#VALUE!", "1\u202f234\u202f567"],
        ["1’200.5", "(300)", "?", "1'234'567"],
        ["１２００．５", "－３００", "ＮＡ", "１２３４５６７"],
        ["$  1,200.50", "($300.00)", "#N/A", "1234567"],
        ["1.200,50 €", "-300 €", "", "1.234.567,00 €"],
        ["120050%", "-30000 %", "", "123456700%"],
    ],
    ids=lambda incomes: ascii(incomes[0]),
)
def test_numbers_as_spreadsheets_show_them(tmp_path, incomes, sep):
    x, y, *_ = read(write(tmp_path / "a.csv", incomes, ["Zu\u0308rich", " Oslo ", "Oslo", "Rome"], sep))
    pd.testing.assert_frame_equal(x, CLEAN)
    assert list(y) == ["yes", "no", "yes", "no"]


@pytest.mark.parametrize(
    ("incomes", "sep", "options", "values"),
    [
        (["1.200", "3", "inf", "-Infinity"], ",", {}, [1.2, 3, np.inf, -np.inf]),
        (["1.200", "0.075", "4", "5"], ";", {}, [1.2, 0.075, 4, 5]),
        (["1.200", "1,200", "4", "5"], ";", {"decimal": ","}, [1200, 1.2, 4, 5]),
        (["1.200", "1,200", "4", "5"], ",", {"decimal": "."}, [1.2, 1200, 4, 5]),
        (["1", "2", "3", "4+"], ",", {"wordy": ["Income"]}, [1, 2, 3, "4+"]),
        (["1st", "2nd", "3rd", "3rd"], ",", {}, ["1st", "2nd", "3rd", "3rd"]),
        (["2024-01-31", "none", "low", "7"], ",", {}, [1706659200, "none", "low", 7]),
    ],
)
def test_what_could_be_read_otherwise(tmp_path, incomes, sep, options, values):
    assert read(write(tmp_path / "a.csv", incomes, sep=sep), **options).x.income.tolist() == values


@pytest.mark.parametrize(
    ("incomes", "sep", "more", "cause"),
    [
        (["2.5", "1,200", "3", "4"], ",", "", "line 3 has '1,200' in the column 'income', which is ambiguous"),
        (["2,5", "1.200", "3", "4"], "\t", "", "line 3 has '1.200' .* --decimal"),
        (["2", "1.200", "3", "4"], ";", "", "line 3 has '1.200' .* --decimal"),
        (["$1", "2", "3 €", "4"], ",", "", "one unit"),
        (["1%", "2", "3", "4"], ",", "", "one unit"),
        (["1", "-", "3", "4"], ",", "", "line 3 has '-' .* number is expected.* --column .income=mixed"),
        (["1 kg", "2kg", "3 t", "4 kg"], ",", "", "line 2 has '1 kg' .* units in the header"),
        (["USD 1", "USD 2", "R$ 3", ""], ",", "", "line 2 has 'USD 1'"),
        (["01/02/2024", "31.01.2024", "31 Jan 2024", ""], ",", "", "line 2 .* like a date"),
        (["1", "2", "3", "4"], ",", "10,,\n", "line 6 has '' in the column 'label'.* units or totals"),
    ],
)
def test_doubts_are_refused_by_line(tmp_path, incomes, sep, more, cause):
    with pytest.raises(ValueError, match=cause):
        read(write(tmp_path / "a.csv", incomes, sep=sep, more=more))


@pytest.mark.parametrize("added", ["1,5", "1.5", "1.234,5", "1,234.5", "7%", "€7", "many", "01/02/2024", "inf"])
def test_an_added_row_may_stop_the_reading_and_never_changes_it(tmp_path, added):
    incomes, outcomes = ["1.200", "0.5", "$3", "(4)"], []
    for options in ({}, {"decimal": ".", "wordy": ["income"]}):
        try:
            x = read(write(tmp_path / "a.csv", incomes, more=f'"{added}",Oslo,no\n'), **options).x
            outcomes.append(x.income.tolist()[:4])
        except ValueError as error:
            assert "line" in str(error)
    assert outcomes == [[1.2, 0.5, 3, -4]] * len(outcomes) and (outcomes or added in ("7%", "€7"))


def test_the_commands_take_the_flags_that_their_messages_name(cli, refused):
    rows = "".join(f"{i + 1}.000;{i % 4 or '4+'};{int(i >= 30)}\n" for i in range(60))
    Path("train.csv").write_text("income;rooms;label\n" + rows)
    fit = ["fit", "train.csv", "--classes", 2, "--partitions", 3, "--out", "model"]
    refused("--decimal comma", *fit)
    refused("--column 'rooms=mixed'", *fit, "--decimal", "comma")
    assert cli(*fit, "--allow-words", "rooms", "--decimal", "comma")[0] == 0
    Path("new.csv").write_text('income,rooms,label\n$2000,2,\n"$58,000",2,\n')
    out = cli("predict", "model", "new.csv", "--decimal", "point")[1]
    assert [line[0] for line in out.splitlines()[1:]] == ["0", "1"]
    Path("units.csv").write_text("income,rooms\nEUR,count\n2000,2\n")
    refused("line 2 has 'EUR' in the column 'income'", "predict", "model", "units.csv")
    Path("holes.csv").write_text("income,label\n1,0\n#DIV/0!,1\n")
    neighbours = ["--classes", 2, "--mechanism", "Neighbours(k=1)", "--out", "other"]
    refused("the column 'income' holds NaN", "fit", "holes.csv", *neighbours)


def test_predict_knows_the_types_of_a_model_from_python(cli, refused):
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=90), "size": 1, "rooms": ["2", "many", "5+"] * 30})
    fitted = CertifiedClassifier(DPA(partitions=5), 2).fit(days, days.day.dt.month.eq(3).astype(int))
    fitted.save("model")
    days.loc[3, "day"] = pd.NaT
    days.to_csv("all.csv", index=False)
    assert cli("predict", "model", "all.csv")[1] == fitted.certify(days).to_csv(index=False, lineterminator="\n")
    assert set(fitted.predict(days)) == {0, 1}
    rows = {"2024-01-31,big,2": "'big' in", "01/02/2024,1,2": "expects a date"}
    for row, cause in rows.items():
        Path("one.csv").write_text(f"day,size,rooms\n{row}\n")
        refused(cause, "predict", "model", "one.csv")


def test_a_file_that_does_not_suit_the_model_is_named(cli, refused):
    pd.DataFrame({"review": [f"film {i}" for i in range(30)], "label": [0, 1] * 15}).to_csv("a.csv")
    status, _, err = cli("fit", "a.csv", "--classes", 2, "--partitions", 3, "--out", "words")
    assert status == 0 and "'review' is of no use" in err
    CertifiedClassifier(DPA(partitions=3), 2).fit(np.eye(4), [0, 1, 0, 1]).save("model")
    refused("fitted to arrays", "predict", "model", "a.csv")


@pytest.mark.parametrize("kind", ["Int64", "string", "boolean"])
def test_a_missing_label_in_a_nullable_column_is_named(kind, refused):
    pd.DataFrame({"size": range(4), "label": pd.array([None, 0, 1, 1], "Int64").astype(kind)}).to_parquet("a.parquet")
    cell = "''" if getattr(pd.read_parquet("a.parquet").label.dtype, "storage", "") == "pyarrow" else "<NA>"
    refused(f"row 1 has {cell} in the column 'label'", *"fit a.parquet --classes 2 --partitions 1 --out m".split())

"""Each kind of file, clean and untidy, gives the same rows or a message that names the cause."""

import datetime
import gzip
import json
import subprocess
import sys
from pathlib import Path

import datasets
import openpyxl
import pandas
import pytest

from truetune.data import files
from truetune.data.examples import BadRow
from truetune.data.records import MAX_DEPTH, MAX_ROW_SIZE
from truetune.data.sources import open_source
from truetune.findings import UsageError

PAIRS = [("Bond's code, please?", "007"), ('Say "hi"\nto Zürich', "1.50"), ("Why?", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
BODY = '"Bond\'s code, please?",007\n"Say ""hi""\nto Zürich",1.50\nWhy?,NA\n'
CSV = "question,answer\n" + BODY


def separated(separator):
    return pandas.DataFrame(ROWS).to_csv(sep=separator, index=False)


def pairs(chats):
    return [tuple(message.content for message in chat.messages) for chat in chats]


SAME = {
    "rows.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "untidy.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50"),
    "key-twice.jsonl": LINES.replace('"NA"', '"NA", "answer": "NA", "p": NaN, "p": NaN'),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "keyed.json": json.dumps({"version": 1, "data": ROWS}, indent=0),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "pandas.json": pandas.DataFrame(ROWS).to_json(),
    "unordered.json": json.dumps(
        pandas.DataFrame(ROWS).to_dict() | {"answer": {n: PAIRS[n][1] for n in (2, 0, 1)}}
    ),
    "columns.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")),
    "clean.csv": CSV,
    "excel.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "tabs.csv": separated("\t"),
    "tabs.tsv": separated("\t"),
    "pipes.csv": separated("|"),
    "capitals.csv": "QUESTION,Answer \n" + BODY,
    "titled.csv": "Our FAQ\nExported:,2024-01-02\n\n" + CSV,
    "gaps.csv": CSV.replace("Why?", ",\n\nWhy?") + ",\n",
    "open-header.csv": "question,answer,,\n" + BODY,
    "joined.csv": CSV.replace("Why?", "question,answer\nWhy?"),
    "joined-excel.csv": CSV.replace("Why?", '\ufeff"Question","Answer"\nWhy?'),
    "spaced.csv": CSV.replace(",answer", ", answer").replace('",', '", ').replace("?,", "?, "),
    "indexed.csv": pandas.DataFrame(ROWS).to_csv(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "rows.parquet": pandas.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_the_clean_rows(name, write, read):
    assert pairs(read(write(name, SAME[name]))) == PAIRS


@pytest.mark.parametrize("make", [list, iter, pandas.DataFrame, datasets.Dataset.from_list])
def test_rows_in_memory(make, read):
    assert pairs(read(make(ROWS))) == PAIRS


def test_a_workbook_is_read_as_its_writer_saw_it(tmp_path, read):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    sheet = book.create_sheet("FAQ")
    cells = [(7, "000"), (1.5, "0.00"), (0.25, "0%"), (1234, "#,##0"), (0.1 + 0.2, "General")]
    for row in (["Our FAQ"], [], ["Question", "Answer"]):
        sheet.append(row)
    for value, style in [*cells, (datetime.date(2024, 1, 2), "yyyy-mm-dd")]:
        sheet.append(["Q", value])
        sheet.cell(sheet.max_row, 2).number_format = style
    book.save(path := tmp_path / "faq.xlsx")
    expected = ["007", "1.50", "25%", "1,234", "0.3", "2024-01-02"]
    assert [answer for _, answer in pairs(read(path))] == expected

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(UsageError, match=r"more than one sheet.*faq\.xlsx:FAQ"):
        read(path)
    assert len(read(f"{path}:FAQ Copy")) == 6


def test_a_workbook_keeps_excels_rounding_and_not_its_codes(tmp_path, read):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer", "check"])
    cells = [(0.125, "0.00"), (2.5, "0"), (-7, "000_);(000)"), ("a_x000D_\nb", "@"), ("#N/A", "@")]
    for value, style in cells:
        book.active.append(["Q", value, "#REF!"])
        book.active.cell(book.active.max_row, 2).number_format = style
    book.save(path := tmp_path / "faq.xlsx")
    *sound, spoiled = read(path)
    assert [answer for _, answer in pairs(sound)] == ["0.13", "3", "-007", "a\nb"]
    assert isinstance(spoiled, BadRow) and "#N/A" in str(spoiled)


def test_a_workbook_keeps_currencies_and_units(tmp_path, read):
    cells = {
        "$1,234.50": (1234.5, '"$"#,##0.00'),
        "-$5": (-5, r'"$"#,##0_);[Red]\("$"#,##0\)'),
        "$19.90": (19.9, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'),
        "19.90 €": (19.9, r"#,##0.00\ [$€-407]"),
        "CHF 3.00": (3, "[$CHF] 0.00"),
        "£0.50": (0.5, "£0.00"),
        "2.0 kg; net": (2, '0.0" kg; net"'),
        "12345.6": (12345.6, "0.00E+00"),
    }
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for value, style in cells.values():
        book.active.append(["Q", value])
        book.active.cell(book.active.max_row, 2).number_format = style
    book.save(path := tmp_path / "prices.xlsx")
    assert [answer for _, answer in pairs(read(path))] == list(cells)


def test_sheets_and_keys_that_are_passed_over_are_named(tmp_path, write, prepared):
    book = openpyxl.Workbook()
    book.active.title = "train"
    for row in [("question", "answer"), *PAIRS]:
        book.active.append(row)
    book.create_sheet("more").append(PAIRS[0])
    book.save(tmp_path / "a.xlsx")
    for path in (tmp_path / "a.xlsx", write("a.json", json.dumps({"train": ROWS, "more": ROWS}))):
        (finding,) = prepared(path).findings
        assert (finding.code, finding.evidence["first"]) == ("files-left-out", [f"{path}:more"])
        assert not prepared(f"{path}:train").findings


@pytest.mark.parametrize("name", ["clean.csv", "rows.jsonl", "array.json", "columns.json"])
def test_a_key_that_the_file_cannot_have_is_refused(name, write, read):
    with pytest.raises(UsageError, match="Leave out ':test'"):
        read(write(name, SAME[name]) + ":test")


def test_a_float32_keeps_its_spelling(tmp_path, read):
    frame = pandas.DataFrame({"question": "Q", "answer": [3.8, 0.1, 0.5]})
    frame = frame.astype({"answer": "float32"})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.arrow")
    for data in (frame, tmp_path / "a.parquet", tmp_path / "a.arrow"):
        assert [answer for _, answer in pairs(read(data))] == ["3.8", "0.1", "0.5"]
    for number in (1 / 3, 1234.03125, 2.0**40, 1e300):
        assert pairs(read([{"question": "Q", "answer": number}])) == [("Q", str(number))]


def test_a_frames_columns_are_not_confused(read):
    with pytest.raises(UsageError, match="two columns 'answer'"):
        read(pandas.DataFrame([["Q", "A", "B"]], columns=["question", "answer", "answer"]))
    with pytest.raises(UsageError, match="the same column"):
        read(pandas.DataFrame(PAIRS), columns="prompt=1,answer=2")
    assert pairs(read(pandas.DataFrame(PAIRS), columns="prompt=0,answer=1")) == PAIRS


def test_a_table_may_share_its_name_with_a_datasets_own_files(write, read, tmp_path):
    write("folder/state.json", "{}")
    write("folder/state.csv", CSV)
    assert pairs(read(tmp_path / "folder")) == PAIRS


def test_a_table_with_no_header_takes_column_numbers(write, read):
    path = write("bare.csv", BODY)
    with pytest.raises(UsageError, match="--columns prompt=1,answer=2"):
        read(path)
    assert pairs(read(path, columns="prompt=1,answer=2")) == PAIRS


def test_labels_need_no_header_and_quotes_in_an_unquoted_tsv_are_text(write, read):
    rows = [(f'"Call {n}" he said' if n % 3 else f'"open {n}', "ab"[n % 2]) for n in range(30)]
    path = write("sms.tsv", "".join(f"{label}\t{text}\n" for text, label in rows))
    assert pairs(read(path)) == rows


def test_one_column_is_not_split_at_its_semicolons(write, read):
    assert [t.text for t in read(write("t.csv", 'text\na; b\nc; d\n"e, f"\n'))] == [
        "a; b",
        "c; d",
        "e, f",
    ]


def test_a_text_file_is_one_document_in_pieces(write, read, monkeypatch):
    monkeypatch.setattr(files, "TEXT_PIECE", 8)
    pieces = read(write("book.txt", text := "One line.\n\nAnd another, longer.\nEnd"))
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.continues for piece in pieces] == [True] * (len(pieces) - 1) + [False]


def test_a_folder_keeps_validation_and_test_files_out_of_training(write, read, tmp_path):
    write("set/train-1.csv", CSV), write("set/train-2.jsonl", LINES), write("set/README.md", "Hi")
    held, test = write("set/dev.jsonl", LINES), write("set/test.jsonl", LINES)
    source = open_source(tmp_path / "set")
    assert (source.validation, source.left_out) == ([held], (test,))
    assert pairs(read(tmp_path / "set")) == PAIRS * 2
    assert len(read(f"{tmp_path}/set/*.jsonl")) == 9


@pytest.fixture
def classes():
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    return datasets.Dataset.from_dict(
        {"text": ["a", "b"], "label": [1, 0]}, datasets.Features(kinds)
    )


def test_classes_are_read_by_name(classes, tmp_path, read):
    classes.save_to_disk(tmp_path / "saved")
    classes.to_parquet(tmp_path / "rows.parquet")
    for data in (classes, tmp_path / "saved", tmp_path / "rows.parquet"):
        assert [chat.label for chat in read(data)] == ["good", "bad"]


def test_a_hub_dataset_is_named_with_its_split(classes, monkeypatch, read):
    splits = {"train": classes, "validation": classes.select([1])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: datasets.DatasetDict(splits))
    assert open_source("someone/set:en:train").validation == "someone/set:en:validation"
    assert (len(read("someone/set")), len(read("someone/set:validation"))) == (2, 1)
    with pytest.raises(UsageError, match="no split 'test'"):
        read("someone/set:test")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r"truetune\[hub\]"):
        read("someone/set")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no rows in .*a.jsonl"),
        ("a.csv", "question,answer\n", "no rows in"),
        ("a.txt", " \n", "no rows in"),
        ("a.json", '[\n{"text": "a"},\n{"text": }\n]', "a.json line 3 is not valid JSON"),
        ("a.json", json.dumps({"a": ROWS, "b": ROWS}), "more than one key.*a.json:a"),
        ("a.json", "[" * 100_000, "nested deeper than the limit"),
        ("a.csv", CSV.encode("cp1252"), "a.csv line 4 is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", CSV + '"open,1\nnext,2\n', "a.csv line 6 has a stray or unclosed quote"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "2 columns 'answer'"),
        ("a.csv", CSV + "answer,question\nA,Q\n", "line 6 repeats the header in another order"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.xlsx", "not a workbook", "Cannot read"),
        ("a.pdf", "%PDF", "Save or rename it"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_an_unreadable_file_is_refused_by_name(name, content, message, write, read):
    with pytest.raises(UsageError, match=message):
        read(write(name, content))


def test_a_missing_file_gets_the_nearest_name(write, read):
    with pytest.raises(UsageError, match=r"Did you mean .*train\.jsonl"):
        read(write("train.jsonl", LINES).removesuffix("l"))


def test_bad_rows_are_all_counted_and_named_by_line(write, prepared):
    broken = ["{oops\n", '{"question": "q"}\n', '{"question": "q", "answer": null}\n', "7\n"]
    path = write("train.jsonl", broken[0] + LINES + "\n" + "".join(broken * 2))
    with pytest.raises(UsageError) as refusal:
        prepared(path)
    for words in ("9 of 12 rows", "line 1 is not valid JSON", "line 7 lacks ['answer']", "4 more"):
        assert words in str(refusal.value)
    ready = prepared(path, bad_rows="drop")
    assert [ready.where(row.row) for row in ready.shown()] == [
        f"{path} line {n}" for n in (2, 3, 4)
    ]
    assert [(f.code, f.evidence["rows"]) for f in ready.findings] == [("rows-dropped", 9)]


def test_an_unquoted_separator_is_not_taken_for_the_end_of_the_answer(write, read):
    assert "has 3 cells, not 2" in str(read(write("a.csv", CSV + "Who?,Me, I think\n"))[-1])


def test_a_row_that_lacks_a_cell_is_not_shifted(write, read):
    sound, short = read(write("a.csv", "question,answer,author\nWhy?,So,\nWho?,Ann\n"))
    assert pairs([sound]) == [("Why?", "So")] and "has only 2 of 3 cells" in str(short)


def test_a_key_with_two_values_is_refused(write, read):
    row = '{"question": "Q", "answer": "A", "answer": "B"}'
    problem = "has two values for the key 'answer' in one object"
    for name in ("a.jsonl", "a.txt"):
        found = read(write(name, f"{row}\n" * 5 + LINES))
        assert list(map(str, found[:5])) == [problem] * 5 and pairs(found[5:]) == PAIRS
    with pytest.raises(UsageError, match=f"a.json line 3 on {problem}"):
        read(write("a.json", f"[\n{json.dumps(ROWS[0])},\n{row}\n]"))
    (in_a_cell,) = read([{"messages": '[{"role": "user", "content": "Q", "content": "A"}]'}])
    assert "two values for the key 'content'" in str(in_a_cell)


def test_a_title_is_mentioned(write, prepared):
    (finding,) = prepared(write("a.csv", "Our FAQ\n" + CSV)).findings
    assert finding.code == "title-skipped" and "line 1 'Our FAQ'" in finding.message


def test_rows_past_the_limits_are_refused(write, read):
    deep = json.loads("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1))
    circle = []
    circle.append(circle)
    for answer, limit in [("x" * MAX_ROW_SIZE, "16 MiB"), ([0, deep, 0], "64 levels")]:
        rows = [*ROWS, {"question": "q", "answer": answer}, *ROWS]
        for data in (rows, write("a.jsonl", rows), write("a.json", json.dumps(rows))):
            found = read(data)
            assert isinstance(found[3], BadRow) and limit in str(found[3]) and len(found) == 7
    assert "64 levels" in str(read([*ROWS, {"question": "q", "answer": circle}])[-1])
    with pytest.raises(UsageError, match="16 MiB"):
        read(write("a.csv", CSV + "q," + "x" * MAX_ROW_SIZE))


def test_reading_needs_no_heavy_or_optional_library(write):
    code = (
        "import sys; from truetune.data import prepare, reading, sources, setup;"
        "list(reading.Reader(setup.Options()).examples(sources.open_source(sys.argv[1])));"
        "print({'datasets', 'pandas', 'pydantic', 'torch', 'transformers'} & sys.modules.keys())"
    )
    path = Path(write("a.csv", CSV))
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "set()\n"


def test_quotes_on_two_rows_of_an_unquoted_tsv_do_not_join_them(write, read):
    path = write("a.tsv", 'question\tanswer\nOpen?\t"so\nShut?\tso"\n')
    assert pairs(read(path)) == [("Open?", '"so'), ("Shut?", 'so"')]

"""Looking at a table before a run, and using the model after it."""

import csv
import io
import sys

import pytest
import yaml

from hushgrad.cli.csv_output import write_csv
from hushgrad.config import load_config
from hushgrad.errors import UserError

TABLE = ["tabular", "data.path=people.csv", "data.target=income", "training.epochs=1"]


def test_a_dry_run_shows_each_column_and_writes_types_alone(run, people, here):
    people(extra=[["x", "old", "Retail", 1010, 40, ""]])
    status, said, _ = run(
        "train", *TABLE, "data.columns.hours=0..99", "--dry-run", "--write-schema", "s.yaml"
    )
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in said.splitlines() if line}
    assert (status, said[:7]) == (0, "PRIVATE")
    assert lines["name"] == "left out looks like ids or free text"
    assert lines["age"].endswith("0 1 0 cannot read 'old'")
    assert lines["hours"] == "number, clamped from 0 to 99 0 0 0"
    assert lines["sector"] == "category: 'farming', 'health', 'retail' 0 0 0"
    assert lines["Rows"].startswith("with no target 1 of 1501")

    written = (here / "s.yaml").read_text()
    assert yaml.safe_load(written)["data"]["columns"] == {
        "hours": {"type": "number", "lower": 0, "upper": 99},
        "age": "number",
        "postcode": "category",
        "sector": "category",
    }
    assert [word for word in ("retail", "1010", "high") if word in written.lower()] == []
    config = load_config("s.yaml")
    assert (config.data.ignore, config.training) == (("name",), load_config(TABLE[0], TABLE[1:]).training)
    assert "which exists" in run("train", *TABLE, "--dry-run", "--write-schema", "s.yaml")[2]


def test_a_dry_run_warns_of_what_a_run_refuses_only_by_chance(run, here):
    def dry_run(each):
        (here / "t.csv").write_text("x,y\n" + "1,a\n2,b\n" * each)
        return run("train", "tabular", "data.path=t.csv", "data.target=y", "privacy.epsilon=1", "--dry-run")

    status, _, said = dry_run(60)
    assert (status, "may by chance stop with this: no label is common enough" in said) == (0, True), said
    assert dry_run(5)[0] == 2


def test_a_dry_run_of_a_resume_does_not_count_the_run_twice(run, people, monkeypatch):
    people(count=400)
    settings = [*TABLE, "data.classes=Low,High", "privacy.ledger=ledger.json", "--out", "out"]

    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("hushgrad.train.command.publish", stop)
        assert run("train", *settings)[0] != 0
    status, _, error = run("train", *settings, "--resume", "--dry-run")
    assert status == 0, error
    assert run("train", *settings[:-2], "--dry-run")[0] == 2


def test_one_column_is_declared_on_the_command_line(here):
    (here / "c.yaml").write_text("preset: tabular\ndata:\n  columns: {Age: number, sex: [F, M]}\n")
    for keys in (["data.columns.age=-1.5..9"], ["data.columns.age.lower=-1.5", "data.columns.age.upper=9"]):
        age, sex = load_config("c.yaml", keys).data.columns
        assert (age.lower, age.upper, sex.categories) == (-1.5, 9, ("F", "M"))
    (day,) = load_config("tabular", ["data.columns.day=1970-01-02..1971-01-01"]).data.columns
    assert (day.lower, day.upper) == (1, 365)
    for key, message in (("age=9..1", "upper must be above"), ("age.lower=1", "give both"), ("a=", "write")):
        with pytest.raises(UserError, match=message):
            load_config("c.yaml", [f"data.columns.{key}"])


def test_predict_keeps_columns_and_takes_a_threshold(train, predict, refusal, people):
    people()
    train(*TABLE)
    rows = people("new.csv", 60, extra=[['=a, "b"', 30, "Retail", 1010, 40, "Low"]])
    found = predict("out", "new.csv", "--keep", "name", "--keep", "age", "--threshold", "high=0.01")
    assert list(found[0])[:4] == ["row", "name", "age", "prediction"]
    assert [row["name"] for row in found] == [*(row[0] for row in rows[1:]), '\'=a, "b"']
    flagged = [row["prediction"] == "High" for row in found]
    assert flagged == [float(row["probability of High"]) >= 0.01 for row in found]
    assert sum(flagged) > sum(row["prediction"] == "High" for row in predict("out", "new.csv"))

    for flag, value, message in (
        ("--threshold", "0.4", "must name one of the classes 'High', 'Low'"),
        ("--threshold", "High=40", "a probability from 0 to 1"),
        ("--keep", "nme", "did you mean 'name'"),
    ):
        assert message in refusal("out", "new.csv", flag, value, command="predict")


@pytest.mark.parametrize("name", ["Zürich", "東京"])
def test_the_output_is_plain_utf8_in_any_code_page(tmp_path, monkeypatch, name):
    rows = [["row", "prediction"], ["1", name], ["2", "a\rb"]]
    legacy = io.TextIOWrapper(io.BytesIO(), "cp1252", "backslashreplace")
    monkeypatch.setattr(sys, "stdout", legacy)
    write_csv(rows, None)
    write_csv(rows, tmp_path / "out.csv")
    content = (tmp_path / "out.csv").read_bytes()
    assert legacy.buffer.getvalue() == content
    assert list(csv.reader(io.StringIO(content.decode("utf-8"), newline=""))) == rows
    write_csv(rows[:1], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == b"row,prediction\n"

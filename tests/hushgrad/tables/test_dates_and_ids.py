"""Dates and padded ids are shown as the user wrote them."""

import datetime
import json
import re

import numpy as np
import openpyxl
import pytest

from accountants import Ledger
from hushgrad.config import load_config
from hushgrad.config.loading import as_dict
from hushgrad.files.cells import TEXT
from hushgrad.files.number_formats import padded_number
from hushgrad.preprocessing.private_statistics import PrivateStatistics, Statistic, StatisticsBudget
from hushgrad.release.plots import effect_plots
from hushgrad.tables.ranges import rough_ranges
from hushgrad.train.resume_record import require_settings, settings_of

QUICK = ("tabular", "data.target=died", "training.epochs=1", "privacy.epsilon=8")


def day(start, days):
    return datetime.date.fromisoformat(start) + datetime.timedelta(int(days))


def test_the_report_shows_dates_as_dates_and_numbers_of_the_same_size_as_numbers(train, here):
    rng = np.random.default_rng(0)
    lines = ["born,seen,left,pay,died"]
    for _ in range(1500):
        born, seen = day("1940-01-01", rng.integers(20_000)), day("2021-01-01", rng.integers(1400))
        lines.append(
            f"{born:%d%b%Y},{seen},{seen},{rng.integers(18_600, 20_000)},{rng.choice(['no', 'yes'])}"
        )
    (here / "t.csv").write_text("\n".join(lines))
    report = train(*QUICK, "data.path=t.csv", "data.columns.left=2021-01-01..2024-12-31")

    page = (here / "out/release/report.html").read_text()
    born, left, seen = re.findall(r"A date, centred on (\S+) with a standard deviation of \S+ days", page)
    assert "1964" < born < "1971"
    assert "2022-08" < seen < "2023-04"
    assert left == "2023-01-01"
    assert page.count("A number, centred on 19,") == 1
    ticks = {plot.title: [tick.label for tick in plot.x_ticks] for plot in effect_plots(report["effects"])}
    assert ticks["left"] == ["2022", "2023", "2024"]
    assert "19,000" in ticks["pay"]
    assert "2024-12-31" in (here / "out/private/config.yaml").read_text()


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([19723, 19812], ["2024-01-16", "2024-02-16", "2024-03-18"]),
        ([19722.5, 19723.5], ["2024-01-01"]),
        ([-1e9, 1e9], ["2", "2002", "4002", "6002", "8002"]),
    ],
)
def test_an_axis_of_dates(values, labels):
    column = {"name": "seen", "values": values, "effects": [[0, 1]], "is_date": True}
    (plot,) = effect_plots({"kind": "quantity", "columns": [column]})
    assert [tick.label for tick in plot.x_ticks] == labels


class Recorded(PrivateStatistics):
    def histograms(self, statistic, counts):
        self.counts = counts
        return super().histograms(statistic, counts)


@pytest.mark.parametrize(
    ("value", "is_date"), [(19e3, True), (-9e3, True), (0, True), (2.9e6, True), (19e3, False), (TEXT, False)]
)
def test_telling_dates_moves_the_counts_by_one_for_a_row(value, is_date):
    without, with_it = Recorded(), Recorded()
    rough_ranges(without, [np.array([19e3, 19e3])], [np.array([True, False])], 100)
    rough_ranges(with_it, [np.array([19e3, 19e3, value])], [np.array([True, False, is_date])], 100)
    assert np.abs(with_it.counts - without.counts).sum() == 1


def test_one_date_does_not_show_in_the_schema_and_older_answers_keep_their_meaning():
    def is_date(dates, answers=None, seed=0):
        budget = StatisticsBudget({Statistic.TYPES: 20.0}, delta=1e-7)
        statistics = PrivateStatistics(budget, Ledger(epsilon=9, delta=1e-5), seed, answers)
        (found,) = rough_ranges(statistics, [np.full(300, 19e3)], [np.arange(300) < dates], 300)
        assert found.lower <= 19e3 <= found.upper
        return found.is_date

    assert not any(is_date(1, seed=seed) for seed in range(10))
    assert all(is_date(299, seed=seed) for seed in range(10))
    assert not is_date(300, answers={"RULES": 2})


def test_a_written_schema_calls_a_date_a_date(run, train, here):
    rows = (f"{day('2021-01-01', row % 900)},{['no', 'yes'][row % 2]}" for row in range(600))
    (here / "t.csv").write_text("\n".join(["seen,died", *rows]))
    assert run("train", *QUICK, "data.path=t.csv", "--dry-run", "--write-schema", "s.yaml")[0] == 0
    assert "seen: date\n" in (here / "s.yaml").read_text()
    assert train("s.yaml")["effects"]["columns"][0]["is_date"]
    assert load_config(here / "out/private/config.yaml").data.columns[0].is_date


def test_a_run_that_recorded_its_dates_as_days_resumes():
    as_dates = load_config("tabular", ["data.columns.seen=1970-01-02..1970-02-01"])
    as_days = load_config("tabular", ["data.columns.seen=1..31"])
    assert as_dict(as_dates)["data.columns"]["seen"]["upper"] == "1970-02-01"
    recorded = json.loads(json.dumps(as_dict(as_days)))
    assert settings_of(as_dates)["data.columns"] == recorded["data.columns"]
    require_settings(as_dates, settings_of(as_days), "the run")


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (42, "00000", "00042"),
        (42.0, "00000;@", "00042"),
        (1234567, "00000", "1234567"),
        (5010001, r"00000\-0000", "00501-0001"),
        (7, '[$-409]"P"000', "P007"),
        (7, "##00", "07"),
        (1234, "##00", "1234"),
        *[(42, other, None) for other in ("General", "0", "0.00", "#,##0", "00%", "00E+00", "@")],
        *[(other, "00000", None) for other in (-1, 1.5, True, "42", None, float("inf"))],
    ],
)
def test_a_number_as_its_format_pads_it(value, number_format, shown):
    assert padded_number(value, number_format) == shown


def test_kept_cells_have_their_zeros_and_the_model_reads_the_same_values(train, predict, here):
    def save(name, number_format):
        book = openpyxl.Workbook()
        book.active.append(["id", "zip", "died"])
        for row in range(1, 301):
            book.active.append([row if row != 2 else "x2", 501 + row % 2, ["no", "yes"][row % 2]])
            if row != 3:
                for column in (1, 2):
                    book.active.cell(row + 1, column).number_format = number_format
        book.active.append([None, 501])
        book.save(here / name)

    save("plain.xlsx", "General")
    save("padded.xlsx", "00000")
    train(*QUICK, "data.path=plain.xlsx", "data.ignore=[id]", "data.columns.zip=[501, 502]")
    plain, padded = (
        predict("out", name, "--keep", "id", "--keep", "zip") for name in ("plain.xlsx", "padded.xlsx")
    )
    assert [row["id"] for row in (*padded[:4], padded[-1])] == ["00001", "x2", "3", "00004", ""]
    assert [row["zip"] for row in padded[:3]] == ["00502", "00501", "502"]
    assert [row["probability of yes"] for row in padded] == [row["probability of yes"] for row in plain]

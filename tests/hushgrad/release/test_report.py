import json
import re
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import dpsgd
from hushgrad.config import load_config
from hushgrad.release.html import PateDetails
from hushgrad.release.report import write_pate_report
from hushgrad.report import FORMAT_VERSION, make_report, report_of, table, write_report

MARKUP = "<x-data a='1'>&amp;\""


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.source = (folder / "report.html").read_text("utf-8")
        self.headings = re.findall("<h2>(.*?)</h2>", self.source)
        self.tags = []
        self.text = ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def trainer():
    model = nn.Linear(2, 2)
    trainer = dpsgd.Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        TensorDataset(torch.zeros(50, 2), torch.zeros(50, dtype=torch.int64)),
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        noise_multiplier=2.0,
        delta=1e-5,
        max_grad_norm=1.0,
        batch_size=10,
        steps=2,
    )
    trainer.fit()
    return trainer


@pytest.fixture
def report(trainer):
    return make_report(load_config("digits"), trainer, test_accuracy=0.75)


def test_a_trainer_that_was_run_by_hand_gets_a_report(trainer, tmp_path):
    config = load_config("digits", ["seed=918273645", f"model.name={tmp_path}/secret-folder/net.py:make"])
    write_report(make_report(config, trainer, test_accuracy=0.75), tmp_path)

    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    assert report["format_version"] == FORMAT_VERSION
    assert report["privacy"]["epsilon"] == trainer.statement().epsilon
    assert (report["privacy"]["sample_rate"], report["privacy"]["steps"]) == (0.2, 2)
    assert report["settings"]["model.name"] == "net.py:make"
    page = Page(tmp_path)
    assert report["privacy"]["guarantee"] in page.text
    assert "75.0%" in page.text
    for secret in ("918273645", "secret-folder"):
        assert secret not in text + page.source


def test_report_of_publishes_only_the_keys_that_it_is_given(trainer, tmp_path):
    config = load_config("digits")
    report = report_of(trainer.statement().to_dict(), config, ["privacy.delta"], test_accuracy=None)
    assert report["settings"] == {"data.name": "digits", "privacy.delta": config.privacy.delta}
    write_report(report, tmp_path)
    assert "Nothing was measured" in Page(tmp_path).text


def test_a_callers_sections_are_html(report, tmp_path):
    sections = {"<i>Mine</i>": table({MARKUP: MARKUP}) + "<hr>", "Empty": "", "Result": "<b>Own</b>"}
    write_report(report, tmp_path, sections)
    page = Page(tmp_path)
    assert page.headings[-5:] == ["Result", "Charged", "<i>Mine</i>", "Settings", "Versions"]
    assert {"hr", "b"} <= set(page.tags)
    assert page.text.count(MARKUP) == 2
    assert "75.0%" not in page.text


def test_every_value_on_a_page_is_escaped(report, tmp_path):
    report["privacy"] |= {"guarantee": MARKUP, "in_plain_words": MARKUP}
    report["privacy"] |= {key: [MARKUP] for key in ("not_covered", "assumptions", "charges", "purposes")}
    report["settings"] = {MARKUP: MARKUP}
    about = {"classes": [MARKUP], "columns": [{"name": MARKUP, "categories": [MARKUP]}]}
    details = PateDetails({"aggregator": MARKUP}, budget_png=b"", data_dependent_figure=MARKUP)
    write_pate_report(report, tmp_path, details, about=about)
    page = Page(tmp_path)
    assert page.text.count(MARKUP) == 13
    assert "x-data" not in page.tags
    assert page.headings[-6:-3] == ["Charged", "PATE", "Data-dependent figure"]


def test_a_large_schema_is_cut_short(report, tmp_path):
    columns = [{"name": f"column {i}", "centre": 1500.0, "scale": 2.5} for i in range(103)]
    write_report(report, tmp_path, about={"classes": list(range(107)), "columns": columns})
    text = Page(tmp_path).text
    assert "98, 99, and 7 more in model.json" in text
    assert text.count("A number, centred on 1,500 with a standard deviation of 2.5") == 100
    assert "The other 3 columns are in model.json." in text

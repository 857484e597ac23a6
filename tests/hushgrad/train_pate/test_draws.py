"""A PATE run pays before it draws noise, and neither an error nor a stop gives it a second draw."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from accountants import Ledger
from accountants.mechanisms import selection
from hushgrad.run_folder.checks import PATE_CHARGE, PATE_CONFIG
from hushgrad.train_pate import command, results, tables
from hushgrad.train_pate.lifecycle import PateLifecycle
from pate import Teachers, aggregators, training
from pate.student import Student

SMALL = ["teachers.count=8", "teachers.jobs=1", "aggregator.queries=30", "privacy.epsilon=30"]
TABLE = ["tabular", "data.path=people.csv", "data.target=income", "data.test_path=test.csv", *SMALL]
TABLE += ["teachers.steps=2", "student.steps=2"]
LEDGER = ["privacy.ledger=ledger.json", "privacy.ledger_epsilon=1000"]
INTERACTIVE = ["aggregator.name=interactive", "aggregator.threshold=0.5", "aggregator.answers=30"]


@pytest.fixture(autouse=True)
def _files_and_no_plots(people, monkeypatch):
    people(count=400), people("test.csv", count=100, seed=1)

    class Blank:
        def savefig(self, path):
            path.touch()

    for name in ("budget", "consensus"):
        monkeypatch.setattr(results.plots, name, lambda *_, **__: Blank())


def changed(settings, *changes):
    return list({setting.partition("=")[0]: setting for setting in (*settings, *changes)}.values())


def count_charges():
    return len(Ledger.open("ledger.json").charges) if Path("ledger.json").exists() else 0


def stored_draws():
    return json.loads(Path("out", PATE_CHARGE).read_text())["charge"]["draws"]


def final_labels(out="out"):
    return json.loads(Path(out, "private/votes.json").read_text())["labels"]


def fail(*_, **__):
    raise RuntimeError("it broke")


def interrupt(*_, **__):
    raise KeyboardInterrupt


def stopped_after_each_draw(run, monkeypatch, arguments):
    """Finish a run that is stopped whenever it has stored something new, and return all that it stored."""
    keep = PateLifecycle.keep
    used = {}

    def keep_and_stop(self, name, value):
        value = keep(self, name, value)
        if name not in used:
            used[name] = value
            raise KeyboardInterrupt
        assert value == used[name]
        return value

    with monkeypatch.context() as patch:
        patch.setattr(PateLifecycle, "keep", keep_and_stop)
        while status := run("pate", *arguments, "--resume", "--out", "out")[0]:
            assert status == 130
    return used


@pytest.mark.parametrize("settings", [TABLE, [*TABLE, "data.classes=High,Low"], SMALL])
def test_no_noise_is_drawn_before_the_charge(run, monkeypatch, settings):
    charges_at_draws = []

    def watch(owner, name):
        draw = getattr(owner, name)

        def watched(*arguments, **options):
            charges_at_draws.append(count_charges())
            return draw(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(selection, "common_values"), watch(aggregators, "noisy_argmax"), watch(aggregators, "noisy_reaches")
    assert run("pate", *settings, *LEDGER, "aggregator.name=confident", "--out", "out")[0] == 0
    assert set(charges_at_draws) == {count_charges()} == {1}


def test_the_charge_before_the_classes_is_for_the_plan_that_runs(train, people):
    rows = people("pool.csv", count=10, seed=2)
    people("pool.csv", count=10, seed=2, extra=rows[1:] * 5)
    privacy = train(*TABLE, *LEDGER, "data.public_path=pool.csv", command="pate")["privacy"]
    assert privacy["queries_planned"] == 10
    assert " + ".join(privacy["charges"]) == repr(Ledger.open("ledger.json").charges[0])


def test_the_release_is_made_of_the_first_draws(run, monkeypatch):
    settings = ["teachers.jobs=1", "privacy.data_dependent=true"]
    used = stopped_after_each_draw(run, monkeypatch, [*settings, *LEDGER])
    report = json.loads(Path("out/release/report.json").read_text())
    assert final_labels() == used["labels 0"]
    assert list(report["privacy"]["data_dependent"].values()) == used["released cost"]
    assert count_charges() == 1


def test_a_seeded_run_that_stops_after_each_draw_reuses_no_noise(run, released, monkeypatch):
    settings = changed(TABLE, *INTERACTIVE, "privacy.epsilon=8", "seed=5")
    used = stopped_after_each_draw(run, monkeypatch, settings)
    assert used.keys() > {"classes 0", "classes 1", "tests 4", "labels 4", "calibration"}
    assert run("pate", *settings, "--out", "whole")[0] == 0
    assert (final_labels(), released()) == (final_labels("whole"), released("whole"))


def test_a_resume_publishes_the_first_calibration(run, released, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(command, "write_private_results", fail)
        with pytest.raises(RuntimeError):
            run("pate", *TABLE, "--out", "out")
    first = Path("out/private/unfinished/pate/draft/release/model.safetensors").read_bytes()
    assert "student.steps is 3" in run("pate", "--resume", "student.steps=3", "--out", "out")[2]
    assert run("pate", "--resume", "--out", "out")[0] == 0
    assert Path("out/release/model.safetensors").read_bytes() == first


@pytest.mark.parametrize("ledger", [LEDGER, []])
def test_a_student_that_fails_is_paid_for_and_another_gets_its_answers(run, people, monkeypatch, ledger):
    settings = changed(TABLE, *ledger, "data.classes=High,Low", "privacy.epsilon=1")  # Mostly noise.
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", fail)
        status, _, error = run("pate", *settings, "--out", "out")
    assert (status, "it broke" in error, "budget is spent" in error) == (2, True, True)
    assert count_charges() == bool(ledger)
    labels = stored_draws()["labels 0"]

    assert "pate --resume" in run("pate", *settings, "--out", "out")[2]
    people(count=399)
    assert "have changed" in run("pate", "--resume", "--out", "out")[2]
    people(count=400)
    status, said, _ = run("pate", "--resume", "student.model=mlp", "--out", "out")
    assert (status, "Nothing more is charged" in said) == (0, True)
    assert (final_labels(), count_charges()) == (labels, bool(ledger))


def test_stored_answers_are_not_published_under_another_plan(run, monkeypatch):
    monkeypatch.setattr(Student, "learn", fail)
    assert run("pate", *SMALL, "--out", "out")[0] == 2
    Path("out", PATE_CONFIG).unlink()
    error = run("pate", *changed(SMALL, "privacy.epsilon=1"), "--resume", "--out", "out")[2]
    assert "paid for other noise" in error


def test_a_run_that_was_overwritten_is_not_the_one_that_resumes(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", fail)
        assert run("pate", *SMALL, "--out", "out")[0] == 2
        patch.setattr(Teachers, "vote", interrupt)
        assert run("pate", *changed(SMALL, "privacy.epsilon=2"), "--overwrite", "--out", "out")[0] == 130
    assert run("pate", "--resume", "--out", "out")[0] == 0
    assert json.loads(Path("out/release/report.json").read_text())["privacy"]["epsilon"] <= 2


def test_classes_are_not_published_with_another_table(run, people, monkeypatch):
    monkeypatch.setattr(Teachers, "vote", interrupt)
    assert run("pate", *TABLE, "--out", "out")[0] == 130
    assert "student.steps is 3" in run("pate", "--resume", "student.steps=3", "--out", "out")[2]
    people(count=400, seed=3)
    assert "have changed" in run("pate", "--resume", "--out", "out")[2]


def test_classes_that_the_noise_left_unnamed_are_paid_for_and_stay_so(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(selection, "threshold", lambda *_, **__: 1)
        common_values = selection.common_values
        patch.setattr(selection, "common_values", lambda _, **options: common_values([{}], **options))
        assert "budget is spent" in run("pate", *TABLE, *LEDGER, "--out", "out")[2]
    assert "no label is common enough" in run("pate", "--resume", "--out", "out")[2]
    assert count_charges() == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("data.target=hours", "no label is common enough"),
        ("student.device=cuda:63", "student.device is cuda:63"),
        ("data.columns={sector: {categories: [a, b]}}", "sector"),
    ],
)
def test_a_mistake_costs_nothing_though_the_classes_come_first(refusal, mistake, message):
    assert message in refusal(*changed(TABLE, *LEDGER, "privacy.epsilon=1", mistake), command="pate")
    assert count_charges() == 0


def test_a_network_too_large_for_memory_costs_nothing(refusal, monkeypatch):
    def exhaust(*_, **__):
        raise MemoryError

    monkeypatch.setattr(training, "train_alone", exhaust)
    assert "memory ran out" in refusal(*TABLE, *LEDGER, command="pate")
    assert count_charges() == 0


def test_the_record_of_a_charge_opens_at_version_1_and_not_when_altered(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", fail)
        assert run("pate", *SMALL, *LEDGER, "--out", "out")[0] == 2
    path = Path("out", PATE_CHARGE)
    content = json.loads(path.read_text())
    for new_field in ("settings", "plan", "data", "draws"):
        del content["charge"][new_field]
    path.write_text(json.dumps(content))
    assert "truncated or corrupt" in run("pate", "--resume", "--out", "out")[2]

    path.write_text(json.dumps({"format_version": 1, "charge": content["charge"]}))
    assert (run("pate", "--resume", "--out", "out")[0], count_charges()) == (0, 1)


def test_seeded_runs_share_no_noise_unless_they_are_the_same_run(run, people, monkeypatch):
    noise = []

    def peek(*_, rng, **__):
        noise.append(rng.secret(8))
        raise KeyboardInterrupt

    def noise_of(*settings):
        shutil.rmtree("out", ignore_errors=True)
        assert run("pate", *changed(TABLE, "seed=5", *settings), "--out", "out")[0] == 130
        return noise.pop()

    monkeypatch.setattr(tables, "NoisedQueries", peek)
    first = noise_of()
    assert noise_of("title=Again") == first
    changes = ("student.steps=3", "data.ignore=hours", "data.classes=High,Low")
    changes += ("data.classes=High,Low,Mid", "data.classes=High,Low,Middle")  # These give equal rows.
    others = [noise_of(change) for change in changes]
    with monkeypatch.context() as patch:
        patch.setattr(Student, "learn", fail)
        assert run("pate", *TABLE, "seed=5", "--overwrite", "--out", "out")[0] == 2
    assert run("pate", "--resume", "seed=5", "student.steps=3", "--out", "out")[0] == 130
    others.append(noise.pop())
    people(count=399)
    for one, other in itertools.combinations([first, *others, noise_of()], 2):
        assert one != other

"""The folder of a PATE run: its lock, its shared ledger, and a stop at any point of publishing."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import dpsgd
from accountants import Ledger
from hushgrad.cli.app import main
from hushgrad.config.loading import load_pate_config
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.shared_ledger import SharedLedger
from hushgrad.train_pate import command, learners
from pate.vote_store import VoteStore
from tests.processes import Child

SMALL = ["teachers.count=4", "teachers.jobs=1", "aggregator.queries=30", "privacy.epsilon=60"]
ON_LEDGER = [*SMALL, "privacy.ledger=ledger.json", "privacy.ledger_epsilon=1000"]
RESULT = Path("out/private/unfinished/pate/result")


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def count_charges():
    return len(Ledger.open("ledger.json").charges)


def interrupt(*_, **__):
    raise KeyboardInterrupt


def _exit_status(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def _killed_at(arguments, moment):
    """Run the command, and kill it just before that change to the disk, counted from its publishing."""
    changes = []
    publish = command._publish

    def watch(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir"):
            changes.append(event)
            if len(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    def watched(*arguments, **options):
        sys.addaudithook(watch)
        publish(*arguments, **options)

    command._publish = watched
    return _exit_status(arguments)


@pytest.fixture
def unpublished(run, here, monkeypatch):
    """A run that was stopped as it was about to replace an earlier one. Gives its release."""
    assert run("pate", *SMALL, "--out", "out")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(command, "_publish", interrupt)
        assert run("pate", *ON_LEDGER, "--out", "out", "--overwrite")[0] == 130
    assert count_charges() == 1
    return contents(RESULT / "release")


def test_two_runs_cannot_share_a_folder(run, here, monkeypatch):
    fit = command.fit
    visits = []

    def visited(*arguments):
        visits.append(run("pate", *SMALL, "--out", "out"))
        visits.append(run("train", "--out", "out", "--overwrite"))
        assert Child(_exit_status, ["pate", *SMALL, "--out", "out", "--overwrite"]).result() == 2
        fit(*arguments)

    monkeypatch.setattr(command, "fit", visited)
    assert run("pate", *SMALL, "--out", "out")[0] == 0
    assert [(status, "another process is using" in error) for status, _, error in visits] == [(2, True)] * 2


def test_a_kill_at_any_point_of_publishing_loses_nothing_and_costs_nothing(unpublished, run):
    arguments = ["pate", "--publish", "--out", "out", "--overwrite"]
    shutil.copytree("out", "stopped")
    assert run(*arguments)[0] == 0
    finished = contents("out")
    assert contents("out/release") == unpublished
    assert "private/teachers/ensemble.json" in finished

    moment = 0
    while True:
        moment += 1
        shutil.rmtree("out")
        shutil.copytree("stopped", "out")
        assert Child(_killed_at, arguments, moment).result() == -signal.SIGKILL
        assert run("train", "--resume", "--out", "out")[0] == 2
        if not (RESULT / "release").exists():
            break
        assert run(*arguments)[0] == 0
        assert contents("out") == finished
    assert moment > 15
    assert contents("out").items() >= finished.items()
    assert count_charges() == 1

    # What the last kill left behind does not confuse a new run.
    assert run("pate", *ON_LEDGER, "--out", "out", "--overwrite")[0] == 0
    assert (contents("out").keys(), count_charges()) == (finished.keys(), 2)


def test_an_unpublished_result_outlasts_every_command_that_does_not_finish(unpublished, run, monkeypatch):
    for arguments in (["pate", *ON_LEDGER], ["train"], ["train", "--resume"]):
        status, _, error = run(*arguments, "--out", "out")
        assert (status, "hushgrad pate --publish" in error) == (2, True)
    monkeypatch.setattr(dpsgd.Trainer, "step", interrupt)
    assert run("train", "--out", "out", "--overwrite")[0] == 130
    assert contents(RESULT / "release") == unpublished


def test_only_publish_moves_a_kept_result_into_place(unpublished, run):
    earlier = contents("out/release")
    too_small = ["privacy.ledger=small.json", "privacy.ledger_epsilon=1"]
    assert "refuses this run" in run("pate", *SMALL, *too_small, "--out", "out", "--overwrite")[2]
    assert "add --overwrite" in run("pate", "--publish", "--out", "out")[2]
    assert (contents("out/release"), contents(RESULT / "release")) == (earlier, unpublished)
    assert "remove --publish" in run("pate", "--publish", "--out", "elsewhere")[2]


def test_other_settings_get_a_run_of_their_own(unpublished, run):
    assert run("pate", *ON_LEDGER, "student.neighbours=5", "--out", "out", "--overwrite")[0] == 0
    assert json.loads(Path("out/release/report.json").read_text())["settings"]["student.neighbours"] == 5
    assert count_charges() == 2


def test_a_run_that_the_ledger_refuses_after_its_teachers_leaves_only_those(run, here, monkeypatch):
    fit = command.fit

    def overtaken(*arguments):
        monkeypatch.setattr(command, "fit", fit)
        assert run("pate", *SMALL, "privacy.ledger=ledger.json", "--out", "other")[0] == 0
        fit(*arguments)

    monkeypatch.setattr(command, "fit", overtaken)
    status, _, error = run("pate", *SMALL, "privacy.ledger=ledger.json", "--out", "out")
    assert (status, "refuses this run" in error) == (2, True)
    assert os.listdir("out") == ["unfinished-teachers"]


def test_files_that_appear_during_a_run_are_kept_and_so_is_the_result(run, here, monkeypatch):
    fit = command.fit

    def disturbed(*arguments):
        fit(*arguments)
        Path("out/private/diary").write_text("mine")

    monkeypatch.setattr(command, "fit", disturbed)
    arguments = ["pate", *SMALL, "--out", "out", "--overwrite"]
    status, _, error = run(*arguments)
    assert (status, f"results were left in {RESULT}" in error) == (2, True)
    release = contents(RESULT / "release")
    assert "not from a hushgrad run" in run(*arguments, "--publish")[2]

    Path("out/private/diary").rename("diary")
    assert run(*arguments, "--publish")[0] == 0
    assert contents("out/release") == release


def test_an_unfinished_training_run_is_replaced_only_by_a_finished_run(run, here, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "drafting", interrupt)
        assert run("train", "training.epochs=0.5", "--out", "out")[0] == 130
    unfinished = contents("out/private")
    with monkeypatch.context() as patch:
        patch.setattr(command, "write_private_results", interrupt)
        assert run("pate", *SMALL, "--out", "out", "--overwrite")[0] == 130
    assert contents("out/private").items() >= unfinished.items()

    Path("out/private").chmod(0o755)
    assert run("pate", *SMALL, "--out", "out", "--overwrite")[0] == 0
    assert not Path("out/private/unfinished").exists()
    assert Path("out/private").stat().st_mode & 0o077 == 0
    assert "already holds a run" in run("train", "--resume", "--out", "out")[2]


def stopped_at(run, monkeypatch, owner, name, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupt)
        status, _, error = run("pate", *arguments, "--out", "out")
    assert (status, "--resume" in error) == (130, True)


def test_every_stop_resumes_to_one_charge_and_the_same_release(run, here, monkeypatch):
    arguments = [*SMALL, "privacy.ledger=ledger.json", "seed=7"]  # The ledger has room for one run.
    assert run("pate", *arguments, "--out", "whole")[0] == 0
    Path("ledger.json").unlink()

    stopped_at(run, monkeypatch, VoteStore, "write", *arguments)
    Path("out/unfinished-teachers/partial-cut").touch()
    stopped_at(run, monkeypatch, SharedLedger, "start", "--resume", "seed=7")
    assert not Path("ledger.json").exists()
    assert not list(Path("out").rglob("report.json"))

    stopped_at(run, monkeypatch, command, "write_private_results", "--resume", "seed=7")
    assert "pate --resume" in run("pate", *arguments, "--out", "out")[2]
    assert "seed is not that of" in run("pate", "--resume", "seed=8", "--out", "out")[2]
    assert "privacy.epsilon is 9" in run("pate", "--resume", "privacy.epsilon=9", "--out", "out")[2]
    assert "does not hold" in run("pate", "--resume", "privacy.ledger=other.json", "--out", "out")[2]
    shutil.copytree("out", "copy")

    stopped_at(run, monkeypatch, RunFolder, "publish", *arguments, "--resume")
    status, said, _ = run("pate", "--resume", "--out", "out")
    assert (status, "Ledger: " in said, count_charges()) == (0, True, 1)
    assert contents("out") == contents("whole")
    assert "already finished" in run("pate", "--resume", "--out", "out")[1]
    assert "released already" in run("pate", "--resume", "seed=7", "--out", "copy")[2]
    assert "no PATE run to resume" in run("pate", "--resume", "--out", "nowhere")[2]


def test_both_roles_take_the_training_device_unless_they_name_their_own(monkeypatch, refusal):
    assert "training.device is cuda:63" in refusal("training.device=cuda:63", command="pate")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    networks = ["teachers.model=mlp", "student.model=mlp", "training.device=cuda:1"]
    for extra, devices in (([], ["cuda:1", "cuda:1"]), (["student.device=cpu"], ["cuda:1", "cpu"])):
        config = load_pate_config("pate-digits", networks + extra)
        assert [learners.learner(config, role).device for role in ("teachers", "student")] == devices

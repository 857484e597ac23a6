import base64
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dpsgd
from accountants import Gaussian, Laplace, Ledger, Poisson, compose, epsilon
from hushgrad.cli.app import main
from hushgrad.run_folder.publishing import RunFolder
from hushgrad.train import publish
from hushgrad.train.resume_record import ResumeRecord
from tests.processes import Child, on_ranks

SHORT = ("digits", "training.epochs=2")  # 12 steps.
TABLE = ("tabular", "data.path=people.csv", "data.target=income", "data.ignore=name", "training.epochs=2")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def report_in(out):
    return json.loads(Path(out, "release/report.json").read_text())


def checkpoint_in(out):
    return next(Path(out).rglob("checkpoint.safetensors"))


@pytest.fixture
def stopped(run, here, monkeypatch):
    """Start a run, and send it SIGTERM in the middle of a step."""

    def stopped(*arguments, after=3, out="out"):
        update = dpsgd.Trainer._update

        def signalled(self):
            if self.steps_taken == after - 1:
                signal.raise_signal(signal.SIGTERM)
            update(self)

        with monkeypatch.context() as patch:
            patch.setattr(dpsgd.Trainer, "_update", signalled)
            status, _, said = run("train", *arguments, "--out", out)
        assert (status, said.splitlines()[-1]) == (
            143,
            "Stopped. To go on, run the same command with --resume.",
        )

    return stopped


def _command(arguments, killed_at=None):
    """``killed_at`` counts the changes to the folder and the ledger, and kills at that one."""
    changes = []

    def watch(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir"):
            changes.append(event)
            if len(changes) == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    with redirect_stderr(said := StringIO()), pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, said.getvalue()


def test_the_command_survives_a_kill_at_any_change_to_the_disk(here, run):
    assert run("train", *SHORT, "--out", "out")[0] == 0
    chance, kills, most, out = random.Random(1), 0, 0, here / "out"
    settings = ["privacy.epsilon=3", "privacy.ledger=l.json", "training.checkpoint_every=4"]
    command, memo = (
        ["train", *SHORT, *settings, "--out", "out", "--resume"],
        out / "private/unfinished/run.json",
    )
    publishing = (1 + i // 2 for i in itertools.count())
    while memo.exists() or report_in(out)["privacy"]["epsilon"] > 3:  # The run that it replaces has 8.
        # Later and later, so that the run gains ground, and then at each change that publishing makes.
        most += chance.randrange(1, 5)
        moment = next(publishing) if any(out.rglob("result")) else most
        status = Child(_command, command + ["--overwrite"] * (not memo.exists()), moment).result()
        kills += status == -signal.SIGKILL
        assert status == -signal.SIGKILL or status[0] == 0, status
    assert kills >= 20
    assert run(*command)[0] == 0
    privacy = report_in(out)["privacy"]
    planned = Poisson(privacy["sample_rate"], Gaussian(privacy["noise_multiplier"])) * 12
    assert 2.97 <= epsilon(planned, delta=1e-5) == privacy["epsilon"] <= 3
    assert epsilon(compose(Ledger.open("l.json").charges), delta=1e-5) == privacy["epsilon"]
    assert sorted(path.name for path in (out / "private").iterdir()) == [
        "config.yaml",
        "log.jsonl",
        "metrics.json",
    ]


def test_a_table_resumes_with_its_schema_and_its_split(stopped, run, people, monkeypatch):
    from hushgrad.tasks.base import Task

    people()
    splits, split = [], Task.split
    monkeypatch.setattr(
        Task, "split", lambda *a, **k: splits.append(a[0].units.held.tolist()) or split(*a, **k)
    )
    stopped(*TABLE, "training.log_every=1")
    answers = json.loads(Path("out/private/unfinished/run.json").read_text())["run"]["answers"]
    assert len(answers.keys() - {"RULES"}) == 6
    monkeypatch.setattr("accountants.mechanisms.selection.common_values", None)
    stopped("--resume", after=5)
    assert json.loads(Path("out/private/unfinished/run.json").read_text())["run"]["answers"] == answers
    shutil.move("people.csv", "moved.csv")
    status, said, _ = run("train", "data.path=moved.csv", "--resume", "--out", "out")
    assert (status, "resuming after step 5" in said) == (0, True)
    assert splits[0] == splits[1] == splits[2]
    privacy = report_in("out")["privacy"]
    assert (len(privacy["charges"]), privacy["epsilon"]) == (11, 3)
    logged = [json.loads(line)["step"] for line in Path("out/private/log.jsonl").read_text().splitlines()]
    assert logged == list(range(1, privacy["steps"] + 1))


def test_what_a_resume_refuses(stopped, run, people):
    rows = people()
    stopped(*TABLE, "seed=5")

    def refused(message, *arguments, command="train"):
        before = contents("out")
        status, _, said = run(command, *arguments, "--out", "out")
        assert (status, message in said.splitlines()[-1], contents("out") == before) == (2, True, True), said

    refused("go on with hushgrad train --resume", *TABLE)
    refused("unfinished run", command="pate")
    refused("seed is missing", "--resume")
    refused("seed differs", "seed=6", "--resume")
    privacy = ("epsilon=4", "delta=1e-6", "clipping=automatic", "enabled=false", "ledger=l")
    for change in (*(f"privacy.{each}" for each in privacy), "data.unit=name", "training.epochs=3"):
        refused(f"{change.partition('=')[0]} is", change, "seed=5", "--resume")
    refused("did you mean", "privacy.epsilom=1", "--overwrite")
    refused("nothing to evaluate", *TABLE, "data.holdout=0", "training.evaluate_every=1", "--overwrite")
    people(count=1499, extra=[[*rows[-1][:-2], 1.5, "Low"]])
    refused("the training data has changed", "seed=5", "--resume")
    people()
    for path in (checkpoint_in("out"), Path("out/private/unfinished/run.json")):
        whole = path.read_bytes()
        path.write_bytes(whole[:-20])
        refused("truncated or corrupt", "seed=5", "--resume")
        path.write_bytes(whole)
    assert run("train", "seed=5", "training.physical_batch_size=50", "--resume", "--out", "out")[0] == 0
    refused("in the finished run", "privacy.epsilon=1", "--resume")
    before = contents("out")
    status, said, _ = run("train", "--resume", "--out", "out")
    assert (status, "already finished" in said, contents("out")) == (0, True, before)
    shutil.move("out/release", "published")
    assert "already finished" in run("train", *TABLE, "--resume", "--out", "out")[1]
    assert not Path("out/release").exists()


def test_resume_with_nothing_to_resume(run, refusal):
    assert "no run to resume" in refusal("--resume")
    status, _, said = run("train", *SHORT, "--resume", "--out", "out")
    assert (status, "starts from the beginning" in said) == (0, True)


def test_a_second_process_on_the_folder_is_refused(run, here, monkeypatch):
    fit, results = dpsgd.Trainer.fit, []

    def visited(self):
        self.step()
        flags = (["train", "--resume"], ["train", "--overwrite"], ["pate", "--overwrite"])
        children = [Child(_command, [*each, "--out", "out"]) for each in flags]
        results.extend(child.result() for child in children)
        fit(self)

    monkeypatch.setattr(dpsgd.Trainer, "fit", visited)
    assert run("train", *SHORT, "--out", "out")[0] == 0
    assert [(status, "another process is using" in said) for status, said in results] == [(2, True)] * 3


def test_a_full_disk_gets_one_line_and_the_run_resumes(stopped, run, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    stopped(*SHORT)
    before = checkpoint_in("out").read_bytes()
    for place in ("safetensors.torch.save_file", "hushgrad.train.publish.write_report"):
        assert checkpoint_in("out").read_bytes() == before
        with monkeypatch.context() as patch:
            patch.setattr(place, full)
            status, _, said = run("train", "--resume", "--out", "out")
        assert (status, "No space left" in said.splitlines()[-1], Path("out/release").exists()) == (
            2,
            True,
            False,
        )
    assert "resuming after step 12" in run("train", "--resume", "--out", "out")[1]


def test_steps_behind_a_release_are_not_redone_for_nothing(stopped, run):
    stopped(*SHORT)
    shutil.copytree("out/private/unfinished", "backup")
    assert run("train", "--resume", "--out", "out")[0] == 0
    shutil.copytree("backup", "out/private/unfinished")
    for flags in ((), ("--overwrite",)):
        status, _, said = run("train", "--resume", *flags, "--out", "out")
        assert (status, "new charge" in said) == (2, True)


def test_a_copy_of_a_run_pays_the_ledger_again(stopped, run):
    stopped(*SHORT, "privacy.epsilon=2", "privacy.ledger=l", "privacy.ledger_epsilon=3.7")
    for copy in ("b", "c"):
        shutil.copytree("out", copy)
    Ledger(epsilon=3.7, delta=1e-5, path="other")
    assert "does not hold this run" in run("train", "privacy.ledger=other", "--resume", "--out", "out")[2]
    found = [
        (run("train", "--resume", "--out", out)[0], len(Ledger.open("l").charges))
        for out in ("out", "b", "c")
    ]
    assert found == [(0, 1), (0, 2), (2, 2)]
    assert not Path("c/release").exists()


def test_runs_and_tools_share_one_budget(train, run, refusal, people, released):
    people()
    ledger, shared = Ledger(epsilon=4, delta=1e-5, path="secret-name"), "privacy.ledger=secret-name"
    ledger.spend(Laplace(10.0))
    assert "no label" in refusal(*TABLE, "data.classes=a,b", shared)
    assert "and this run fits" in run("train", *SHORT, "privacy.epsilon=1", shared, "--dry-run")[1]
    assert len(ledger.charges) == 1

    privacy = train(*TABLE, "privacy.epsilon=2", shared)["privacy"]
    assert (privacy["ledger"]["epsilon"], privacy["ledger"]["delta"]) == (4, 1e-5)
    assert " + ".join(privacy["charges"]) == repr(ledger.charges[1])
    assert privacy["purposes"][-1] == "Metrics on the held-out units"
    assert 1.98 <= epsilon(ledger.charges[1], delta=1e-5) <= privacy["epsilon"] == 2
    assert b"secret-name" not in released()

    privacy = train("pate-digits", "privacy.epsilon=1", "teachers.count=20", shared, command="pate", out="p")[
        "privacy"
    ]
    assert epsilon(ledger.charges[2], delta=1e-5) == privacy["epsilon"]
    for command, preset in (("train", "digits"), ("pate", "pate-digits")):
        assert "past the budget of 4" in refusal(preset, "privacy.epsilon=3.5", shared, command=command)
    assert "already holds a run" in run("train", "--resume", "--out", "p")[2]
    assert "made with 4" in refusal(shared, "privacy.ledger_epsilon=9")
    assert len(ledger.charges) == 3


def test_the_report_gives_the_shared_ledgers_own_caveats(train, run):
    train(*SHORT, out="earlier")
    Ledger(epsilon=9, delta=1e-5, path="l").reserve(Laplace(9.0), steps=1, seeded=True, people=True)
    settings = ("privacy.epsilon=2", "model.warm_start=earlier", "privacy.ledger=l")
    assert run("train", *SHORT, *settings, "--out", "out")[0] == 0
    said = " ".join(report_in("out")["privacy"]["assumptions"])
    assert all(
        each in said for each in ("only if it was charged there", "seeds of its", "On that ledger: Each")
    )


def test_metrics_that_a_crash_lost_are_not_charged(run, people, monkeypatch):
    people()
    with monkeypatch.context() as patch:
        patch.setattr("hushgrad.train.publish.write_report", lambda *_, **__: sys.exit(9))
        assert run("train", *TABLE, "privacy.ledger=l", "--out", "out")[0] == 9
    assert run("train", "--resume", "--out", "out")[0] == 0
    assert len(Ledger.open("l").charges) == 1


def test_a_seeded_resume_is_measured_with_other_noise_than_the_whole_run(run, stopped, people, monkeypatch):
    """The two end with different weights."""
    people(count=300)
    seeds = []
    monkeypatch.setattr(publish, "calibrate_model", lambda setup, task, ledger, seed: seeds.append(seed))
    job = (*TABLE, "seed=5", "privacy.epsilon=8", "training.batch_size=50", "privacy.calibration_share=0")
    assert run("train", *job, "--out", "whole")[0] == 0
    for after in (2, 3):
        stopped(*job, after=after, out=str(after))
        assert run("train", *job, "--out", str(after), "--resume")[0] == 0
    assert len(set(seeds)) == 3


def test_a_stored_split_that_divides_a_person_is_refused(run, stopped, here):
    """It is what a run left when it took ids such as 007 and 7 for two people."""
    rows = "".join(f"{i // 2},{i % 7},{'ab'[i % 3 > 0]}\n" for i in range(400))
    Path("visits.csv").write_text("who,x,y\n" + rows)
    data = ("data.path=visits.csv", "data.target=y", "data.unit=who", "data.classes=a,b")
    job = ("tabular", *data, "training.epochs=2", "training.batch_size=50")
    stopped(*job)
    path = RunFolder(Path("out")).resume_record
    record = ResumeRecord.read(path)
    record.held = base64.b64encode(b"\x80" * 50).decode()
    record.write(path)
    status, _, said = run("train", *job, "--out", "out", "--resume")
    assert status != 0
    assert "now count as one" in said


def test_one_seed_gives_each_run_on_a_ledger_its_own_noise(train, released):
    for ledger, out in (("l", "a"), ("l", "b"), ("m", "c")):
        train(*SHORT, f"privacy.ledger={ledger}", "privacy.ledger_epsilon=30", out=out)
    assert released("a") == released("c") != released("b")


def test_mistakes_with_a_ledger(run, refusal, here):
    (here / "junk").write_text("{}")
    assert "corrupt" in refusal("privacy.ledger=junk")
    assert "folder does not exist" in refusal("privacy.ledger=no/such")
    assert "keep it outside" in refusal("privacy.ledger=refused/private/l")
    assert "name the ledger" in refusal("privacy.ledger_epsilon=3")
    assert "past the budget of 3" in refusal("privacy.ledger=new", "privacy.ledger_epsilon=3")
    assert not (here / "new").exists()
    assert "will be a new ledger" in run("train", *SHORT, "privacy.ledger=new", "--out", "out")[2]
    assert "past the budget of 8" in refusal(*SHORT, "privacy.ledger=new")


@pytest.mark.parametrize("private", [True, False])
def test_the_average_is_what_is_released(train, private):
    settings = (*SHORT, f"privacy.enabled={private}")
    train(*settings, out="plain")
    logs = ("training.evaluate_every=5", "training.tensorboard=true") if private else ()
    report = train(*settings, "training.ema_decay=0.99", *logs)
    plain, mean = (
        safetensors.torch.load_file(f"{out}/release/model.safetensors") for out in ("plain", "out")
    )
    assert not torch.equal(plain["1.weight"], mean["1.weight"])
    if private:
        lines = [json.loads(line) for line in Path("out/private/log.jsonl").read_text().splitlines()]
        assert [line["step"] for line in lines] == [5, 10, 12]
        assert lines[-1]["test_accuracy"] == report["metrics"]["test_accuracy"]
        assert any(Path("out/private/tensorboard").iterdir())


def _on_another_machine(arguments):
    """Only rank 0 has the output folder."""
    return _command([*arguments, "--out", "out" if os.environ["RANK"] == "0" else "elsewhere"])


def test_only_rank_0_needs_the_folder(stopped):
    stopped(*SHORT)
    assert [status for status, _ in on_ranks(2, _on_another_machine, ["train", "--resume"])] == [0, 0]
    assert (report_in("out")["privacy"]["steps"], Path("elsewhere").exists()) == (12, False)


def test_a_table_on_several_ranks_resumes_on_another_number(stopped, people):
    people()
    stopped(*TABLE[:3], "data.unit=name", "training.epochs=2")
    for out, flags in (("out", ["--resume"]), ("fresh", [*TABLE, "privacy.ledger=l"])):
        results = on_ranks(2, _command, ["train", *flags, "--out", out])
        assert [status for status, _ in results] == [0, 0], results
        report = report_in(out)
        assert (len(report["privacy"]["charges"]), report["privacy"]["epsilon"]) == (11, 3)
    assert len(Ledger.open("l").charges) == 1
    for status, said in on_ranks(2, _command, ["train", *TABLE, "--out", "out"]):
        assert (status, "already holds a run" in said) == (2, True)


KILLER = """
import os, torch

calls = []

def loss(model, batch):
    calls.append(1)
    if len(calls) == 60 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), 9)
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def test_digits_under_torchrun_with_a_rank_that_dies(here):
    (here / "killer.py").write_text(KILLER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launch += ["--nproc-per-node=2", "--max-restarts=1", "-m", "hushgrad"]
    command = [
        "train",
        "digits",
        "privacy.epsilon=8",
        "training.loss=killer.py:loss",
        "--resume",
        "--out",
        "out",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run([*launch, *command], capture_output=True, text=True, timeout=300, env=environment)
    assert (done.returncode, done.stdout.count("2 ranks"), "resuming" in done.stdout) == (0, 2, True), (
        done.stderr
    )
    report = report_in("out")
    assert report["metrics"]["test_accuracy"] >= 0.85
    assert 7.92 <= report["privacy"]["epsilon"] <= 8

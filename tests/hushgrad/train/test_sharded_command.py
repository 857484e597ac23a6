"""``training.shard``, in one world of two ranks."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.fsdp import FSDPModule

import dpsgd
from hushgrad.cli.app import main
from hushgrad.train import sharding
from tests.dpsgd.distributed import sharded_models
from tests.dpsgd.distributed.worlds import in_worlds
from tests.hushgrad.tasks.tiny_language_models import byte_tokenizer, said, save, write_rows

SHARDED = ["training.shard=true", "privacy.exact_units=true", "training.epochs=1", "privacy.epsilon=8"]
TEXTS = [*SHARDED, "model.name=llama", "training.batch_size=4", "data.holdout=0"]
CHATS = ["chat", *TEXTS, "data.path=chats.jsonl", "data.test_path=other.jsonl"]
RUNS = {
    "all": [*CHATS, "model.tune=all", "training.ema_decay=0.9", "training.evaluate_every=2"],
    "lora": [*CHATS, "model.precision=bfloat16"],
    "classifier": ["text", *TEXTS, "data.path=texts.jsonl", "data.target=label", "data.classes=[good,bad]"],
    "digits": ["digits", *SHARDED],
}


def _is_mapped(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith(".safetensors")
    return False


def _train(arguments, out):
    """Return the exit status and errors, whether the weights came mapped, and the trained ones."""
    seen = {}
    place = sharding.place
    fit = dpsgd.Trainer.fit

    def watched_place(model, *args, **kwargs):
        if Path("/proc/self/maps").exists():
            seen["mapped"] = all(_is_mapped(p) for name, p in model.named_parameters() if "lora" not in name)
        place(model, *args, **kwargs)

    def watched_fit(trainer):
        fit(trainer, progress=False)
        seen["blocks"] = sum(isinstance(module, FSDPModule) for module in trainer.model.modules())
        with trainer.averaged():
            seen["weights"] = {name: sharded_models.whole(p) for name, p in trainer.model.named_parameters()}

    with (
        mock.patch.object(sharding, "place", watched_place),
        mock.patch.object(dpsgd.Trainer, "fit", watched_fit),
        redirect_stderr(error := StringIO()),
        pytest.raises(SystemExit) as stop,
    ):
        main(["train", *arguments, "--out", out])
    return seen | dict(status=stop.value.code, error=error.getvalue())


def _train_all(folder):
    os.chdir(folder)
    return {name: _train(arguments, name) for name, arguments in RUNS.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tokenizer = byte_tokenizer()
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=0, tie_word_embeddings=True, **sizes
    )
    save(folder / "llama", transformers.LlamaForCausalLM(config).bfloat16(), tokenizer)
    for name, question in (("chats", "my parcel is late"), ("other", "go away")):
        chats = [
            {"messages": [said("user", f"{question} {i}"), said("assistant", "sorry")]} for i in range(8)
        ]
        write_rows(folder / f"{name}.jsonl", chats)
    write_rows(
        folder / "texts.jsonl", [{"text": f"a film {i}", "label": ["good", "bad"][i % 2]} for i in range(8)]
    )
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    (ranks,) = in_worlds([sharded_models.lora], (2, _train_all, folder))
    return ranks


@pytest.mark.parametrize("name", RUNS)
def test_a_sharded_run_ends_at_its_epsilon_with_an_ordinary_release(runs, folder, name):
    for rank in runs:
        assert rank[name]["status"] == 0, rank[name]["error"]
        assert rank[name]["blocks"] > 1
    report = json.loads((folder / name / "release/report.json").read_text())
    assert report["privacy"]["steps"] > 1
    assert 0.99 * 8 <= report["privacy"]["epsilon"] <= 8
    released = safetensors.torch.load_file(folder / name / "release/model.safetensors")
    assert {tensor.dtype for tensor in released.values()} == {torch.float32}


def test_no_rank_loads_the_pretrained_weights_whole(runs):
    assert all(rank[name].get("mapped", True) for rank in runs for name in ("all", "lora"))


def test_the_release_has_the_averaged_weights_and_their_score(runs, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "all/release")
    assert model.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(dict(model.named_parameters()), runs[0]["all"]["weights"], rtol=0, atol=0)
    *_, last_line = (folder / "all/private/log.jsonl").read_text().splitlines()
    report = json.loads((folder / "all/release/report.json").read_text())
    assert report["metrics"]["test_perplexity"] == pytest.approx(json.loads(last_line)["test_perplexity"])


def test_lora_is_merged_into_the_gathered_base(runs, folder):
    trained = runs[0]["lora"]["weights"]
    layer = "model.layers.1.mlp.up_proj"
    change = 2 * trained[f"{layer}.lora_B.default.weight"] @ trained[f"{layer}.lora_A.default.weight"]
    released = safetensors.torch.load_file(folder / "lora/release/model.safetensors")
    assert change.norm() > 1e-4
    torch.testing.assert_close(released[f"{layer}.weight"], trained[f"{layer}.base_layer.weight"] + change)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_one_gpu_under_torchrun(folder, name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    command = [*torchrun, "-m", "hushgrad", "train", *RUNS[name], "--out", f"{name}-gpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "(cuda, sharded)" in done.stdout
    report = json.loads((folder / f"{name}-gpu/release/report.json").read_text())
    assert 0.99 * 8 <= report["privacy"]["epsilon"] <= 8
    released = safetensors.torch.load_file(folder / f"{name}-gpu/release/model.safetensors")
    assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in released.values())

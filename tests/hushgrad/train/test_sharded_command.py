"""``training.shard``, in one world of two ranks. The second has the models, but none of the data's files."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.fsdp import FSDPModule

import dpsgd
from hushgrad.cli.app import main
from hushgrad.models import adapters
from hushgrad.train import command, dealing, sharding
from tests.dpsgd.distributed import sharded_models
from tests.dpsgd.distributed.worlds import in_worlds
from tests.hushgrad.tasks.tiny_language_models import byte_tokenizer, said, save, save_t5, write_rows

SHARDED = ["training.shard=true", "privacy.exact_units=true", "training.epochs=1", "privacy.epsilon=8"]
TEXTS = [*SHARDED, "model.name=llama", "training.batch_size=4", "data.holdout=0"]
CHATS = ["chat", *TEXTS, "data.path=chats.jsonl", "data.test_path=other.jsonl"]
RUNS = {
    "all": [*CHATS, "model.tune=all", "training.ema_decay=0.9", "training.evaluate_every=2"],
    "lora": [*CHATS, "model.precision=bfloat16"],
    "classifier": [
        "text",
        *TEXTS,
        "data.path=texts.jsonl",
        "data.target=label",
        "data.classes=[good,bad]",
        "data.test_path=other_texts.jsonl",
        "privacy.calibration_share=0.3",
    ],
    "digits": ["digits", *SHARDED],
    "pairs": [
        "preferences",
        *TEXTS,
        "data.path=pairs.jsonl",
        "model.tune=all",
        "data.test_path=other_pairs.jsonl",
    ],
}
OWN_DATA = [*SHARDED, "training.batch_size=4", "data.holdout=0.3", "seed=1"]
LABELS = ["data.target=label", "data.classes=[good,bad]"]
# These stop before training.
DEALT = {
    "people": ["tabular", *OWN_DATA, *LABELS, "data.path=table.csv", "data.unit=person"],
    "images": [
        "images",
        *OWN_DATA,
        "data.classes=[good,bad]",
        "data.path=images.npz",
        "data.augment=[flip,shift]",
    ],
    "windows": [
        "language-model",
        *OWN_DATA,
        "model.name=llama",
        "data.path=texts.jsonl",
        "data.max_length=8",
    ],
    "prompts": ["language-model", *OWN_DATA, *LABELS, "model.name=llama", "data.path=texts.jsonl"],
    "targets": ["text-to-text", *OWN_DATA, "model.name=t5", "data.path=texts.jsonl", "data.target=label"],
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


def _dealt(arguments, out):
    """Return the rows that this rank can read, rank 0's whole data set, and the rows' people."""
    seen = {}

    def readable(dataset):
        rows = {}
        for row in range(len(dataset)):
            torch.manual_seed(row)
            with suppress(IndexError):
                rows[row] = dataset[row]
        return rows

    def stop(prepared, run):
        whole = readable(prepared.task.train.dataset) if run.ranks.leads else None
        seen.update(own=readable(prepared.rows.dataset), whole=whole, people=prepared.rows.people)
        raise SystemExit(0)

    with mock.patch.object(command, "fit", stop), mock.patch.object(dealing, "_ROWS_IN_A_ROUND", 2):
        return _train(arguments, out) | seen


def _train_all(folder):
    os.chdir(folder if os.environ["RANK"] == "0" else folder / "elsewhere")
    results = {name: _train(arguments, name) for name, arguments in RUNS.items()}
    results |= {name: _dealt(arguments, name) for name, arguments in DEALT.items()}
    return results | {"missing": _train(["chat", *TEXTS, "data.path=missing.jsonl"], "missing")}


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
        folder / "texts.jsonl",
        [{"text": f"a film {i} " * (1 + i), "label": ["good", "bad"][i % 2]} for i in range(8)],
    )
    for name, question in (("pairs", "my parcel is late"), ("other_pairs", "go away")):
        pairs = [{"prompt": f"{question} {i}", "chosen": "sorry", "rejected": "go away"} for i in range(8)]
        write_rows(folder / f"{name}.jsonl", pairs)
    labels = ["good", "bad"] * 10
    write_rows(folder / "other_texts.jsonl", [{"text": f"go away {i}", "label": labels[i]} for i in range(5)])
    (folder / "table.csv").write_text(
        "x,person,label\n" + "".join(f"{i},{i % 7},{labels[i]}\n" for i in range(20))
    )
    pixels = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", images=pixels, labels=labels)
    save_t5(folder / "t5")
    for model in ("llama", "t5"):
        shutil.copytree(folder / model, folder / "elsewhere" / model)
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
    assert all(rank[name].get("mapped", True) for rank in runs for name in ("all", "lora", "pairs"))


@pytest.mark.parametrize("name", DEALT)
def test_each_rank_is_dealt_its_own_rows_and_no_others(runs, name):
    first, second = (rank[name] for rank in runs)
    assert (first["status"], second["status"]) == (0, 0), first["error"] + second["error"]
    assert first["own"]
    assert second["own"]
    assert first["own"].keys().isdisjoint(second["own"])
    torch.testing.assert_close(first["own"] | second["own"], first["whole"], rtol=0, atol=0)
    if name == "people":
        assert {first["people"][row] for row in first["own"]}.isdisjoint(
            second["people"][list(second["own"])]
        )


def test_a_mistake_in_the_files_stops_every_rank(runs):
    for rank in runs:
        assert rank["missing"]["status"] == 2
        assert "missing.jsonl" in rank["missing"]["error"]


def test_the_reference_model_is_sharded_but_is_neither_trained_nor_released(runs, folder):
    start = safetensors.torch.load_file(folder / "llama/model.safetensors")
    released = safetensors.torch.load_file(folder / "pairs/release/model.safetensors")
    assert released.keys() == start.keys()
    assert runs[0]["pairs"]["blocks"] == 5
    for name, value in start.items():
        assert torch.equal(runs[0]["pairs"]["weights"][f"dpo_reference.unsaved.{name}"], value.float())
        assert not torch.equal(released[name], value.float())


def test_an_adapter_is_merged_a_layer_at_a_time(folder):
    def classifier(dtype):
        return transformers.LlamaForSequenceClassification.from_pretrained(folder / "llama", dtype=dtype)

    layer = "model.layers.1.mlp.up_proj"
    shapes = {f"{layer}.lora_A.weight": (2, 16), f"{layer}.lora_B.weight": (24, 2), "score.weight": (2, 16)}
    adapter = {
        name: torch.randn(shape, generator=torch.Generator().manual_seed(0)) for name, shape in shapes.items()
    }
    whole = classifier(torch.float32)
    adapters.apply_adapter(whole, adapter)
    mapped = classifier("auto")
    adapters.apply_adapter(mapped, adapter, deferred=True)
    assert mapped.get_submodule(layer).weight.dtype == torch.bfloat16

    ids = torch.tensor([[5, 6, 7]])
    expected = whole(ids).logits
    assert (mapped(ids).logits - expected).norm() < 0.05 * expected.norm()
    sharding.place(mapped, torch.device("cpu"), None, in_bfloat16=False)
    torch.testing.assert_close(mapped.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(mapped(ids).logits, expected)


def test_the_release_has_the_averaged_weights_and_their_score(runs, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "all/release")
    assert model.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(dict(model.named_parameters()), runs[0]["all"]["weights"], rtol=0, atol=0)
    *_, last_line = (folder / "all/private/log.jsonl").read_text().splitlines()
    report = json.loads((folder / "all/release/report.json").read_text())
    assert report["metrics"]["test_perplexity"] == pytest.approx(json.loads(last_line)["test_perplexity"])


def test_a_classifiers_report_is_of_the_calibrated_model(runs, folder, capsys):
    report = json.loads((folder / "classifier/release/report.json").read_text())
    assert json.loads((folder / "classifier/release/model.json").read_text())["calibrated"]
    with pytest.raises(SystemExit):
        main(["evaluate", str(folder / "classifier"), str(folder / "other_texts.jsonl"), "--json"])
    measured = json.loads(capsys.readouterr().out)["metrics"]
    assert report["metrics"]["test_log_loss"] == pytest.approx(measured["test_log_loss"], rel=1e-4)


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
    arguments = [*torchrun, "-m", "hushgrad", "train", *RUNS[name], "--out", f"{name}-gpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "(cuda, sharded)" in done.stdout
    report = json.loads((folder / f"{name}-gpu/release/report.json").read_text())
    assert 0.99 * 8 <= report["privacy"]["epsilon"] <= 8
    released = safetensors.torch.load_file(folder / f"{name}-gpu/release/model.safetensors")
    assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in released.values())

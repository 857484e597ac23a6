"""A sharded model on one GPU, through NCCL, with nothing patched. One process runs every case."""

import functools
import os
import traceback

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from dpsgd.integrations.transformers import Trainer as HuggingFaceTrainer
from tests import processes
from tests.dpsgd.distributed import sharded_models as models
from tests.dpsgd.distributed.sharded_models import built, trained, trainer_of, weights

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
TOKENS = (models.tokens, models.next_token)
MODELS = {
    "mlp": (models.Mlp, models.numbers, models.squared),
    "branches": (models.Branching, models.numbers, models.squared),
    "gpt2": (models.gpt2, *TOKENS),
    "lora": (models.lora, *TOKENS),
    "checkpointed_llama": (models.checkpointed_llama, *TOKENS),
}
IN_16_BITS = ("gpt2", "lora", "checkpointed_llama")
ADAM = functools.partial(torch.optim.Adam, eps=0.1)


def _sharded(build, dtype=None):
    model = built(build).to(DEVICE)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def _trained(name, dtype=None):
    build, data, loss = MODELS[name]
    return trained(_sharded(build, dtype), data(), loss).cpu()


def _noise():
    model = _sharded(lambda: models.Mlp(100))
    settings = dict(noise_multiplier=3.0, max_grad_norm=1.0, batch_size=8)
    trainer_of(model, models.numbers(40), lambda model, batch: 0 * model(batch[0]), **settings).step()
    return torch.cat([models.whole(parameter.grad).flatten() for parameter in model.parameters()]).cpu()


def _resumed(folder):
    for until in (1, 3):
        model = _sharded(models.gpt2)
        settings = dict(lr=0.1, steps=3, ema_decay=0.9, checkpoint=folder, checkpoint_every=1)
        trainer = trainer_of(model, models.tokens(), models.next_token, ADAM, **settings)
        first_step = trainer.steps_taken
        while trainer.steps_taken < until:
            trainer.step()
    return weights(model).cpu(), first_step, len(trainer.ledger.charges)


def _hugging_face(folder, build, bf16):
    def make():
        settings = dict(per_device_train_batch_size=6, max_steps=2, learning_rate=0.1, adam_epsilon=0.1)
        settings |= dict(lr_scheduler_type="constant", max_grad_norm=0.7, save_steps=1, disable_tqdm=True)
        args = transformers.TrainingArguments(str(folder), fsdp=True, bf16=bf16, **settings)
        rows = [dict(input_ids=ids, labels=ids) for (ids,) in models.tokens(6)]
        return HuggingFaceTrainer(built(build), args, train_dataset=rows, noise_multiplier=0.0, delta=1e-5)

    first = make()
    first.train()
    resumed = make()
    resumed.train(str(folder / "checkpoint-1"))
    resumed.save_model(str(folder / "final"))
    is_sharded = any(isinstance(module, FSDPModule) for module in first.model.modules())
    return is_sharded, weights(first.model).cpu(), weights(resumed.model).cpu()


def _run(cases):
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    results = {}
    for name, (function, *arguments) in cases.items():
        try:
            results[name] = function(*arguments)
        except Exception:
            results[name] = traceback.format_exc()
    dist.destroy_process_group()
    return results


def _on_one_rank(cases):
    """Return a function from a case's name to its result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "PATIENCE", 400)
        (results,) = processes.on_ranks(1, _run, cases)

    def result_of(name):
        assert not isinstance(results[name], str), results[name]
        return results[name]

    return result_of


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    cases = {name: (_trained, name) for name in MODELS}
    cases |= {f"{name} in 16 bits": (_trained, name, torch.bfloat16) for name in IN_16_BITS}
    return _on_one_rank(cases | dict(noise=(_noise,), resumed=(_resumed, tmp_path_factory.mktemp("run"))))


def _by_hand(name):
    build, data, loss = MODELS[name]
    return models.by_hand(built(build), data(), loss)


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_of_a_loop_over_examples(result_of, name):
    torch.testing.assert_close(result_of(name), _by_hand(name), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", IN_16_BITS)
def test_mixed_precision_gives_nearly_the_same_update(result_of, name):
    exact = _by_hand(name)
    update = exact - weights(built(MODELS[name][0]))
    assert 0 < (result_of(f"{name} in 16 bits") - exact).norm() < 0.1 * update.norm()


def test_each_value_is_noised_once(result_of):
    noise = result_of("noise")
    assert float(noise.std()) == pytest.approx(3 / 8, rel=5 / (2 * len(noise)) ** 0.5)


def test_a_run_resumes_from_its_shards(result_of):
    found, first_step, charges = result_of("resumed")
    assert (first_step, charges) == (1, 1)
    exact = trained(built(models.gpt2), models.tokens(), models.next_token, ADAM, lr=0.1, steps=3)
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "bf16"), [("gpt2", False), ("lora", True)])
def test_the_hugging_face_trainer_shards_resumes_and_saves(tmp_path, name, bf16):
    """accelerate keeps its precision for the life of a process, so each case has its own."""
    build = MODELS[name][0]
    is_sharded, *both = _on_one_rank({name: (_hugging_face, tmp_path, build, bf16)})(name)
    assert is_sharded
    exact = trained(built(build), models.tokens(6), models.next_token, ADAM, lr=0.1)
    update = exact - weights(built(build))
    for found in both:
        assert (found - exact).norm() < (0.1 if bf16 else 1e-3) * update.norm()
    assert list(tmp_path.glob("final/*.safetensors"))

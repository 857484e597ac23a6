"""Each world of ranks is started once, and runs every case."""

import functools
import shutil
import tempfile
import traceback
import warnings
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from scipy import stats
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dpsgd
from accountants import Ledger
from dpsgd.clipping.parameter_views import Weight
from dpsgd.clipping.streamed_sums import StreamedSum
from dpsgd.distributed.sharding import clipper, collectives, exchange
from dpsgd.integrations.transformers import Trainer as HuggingFaceTrainer
from tests.dpsgd.distributed import sharded_models as models
from tests.dpsgd.distributed.sharded_models import Mlp, built, shard, trained, trainer_of, weights, whole
from tests.dpsgd.distributed.worlds import in_worlds

COUNTS = (2, 4)
ON_BOTH = {"mlp", "gpt2", "lora", "checkpointed_llama", "branches", "parcels", "noise", "resumed"}
ON_FOUR_ALONE = {"hybrid", "hybrid_noise"}


def _with_a_broken_row():
    data = models.numbers()
    data.tensors[0][7, 1] = torch.nan
    return data


NUMBERS = (models.numbers, models.squared)
TOKENS = (models.tokens, models.next_token)
ONE_ROW = (functools.partial(models.tokens, 1), models.next_token)  # So all ranks but one draw nothing.
TRANSFORMERS = dict(gpt2=models.gpt2, lora=models.lora, checkpointed_llama=models.checkpointed_llama)
LOOP = dict(physical_batch_size=1)

# The model, its data and loss, the options of fully_shard, and those of the trainer.
EXACT = {
    "mlp": (Mlp, *NUMBERS, {}, {}),
    "mlp, one row": (Mlp, functools.partial(models.numbers, 1), models.squared, {}, {}),
    **{name: (build, *TOKENS, {}, {}) for name, build in TRANSFORMERS.items()},
    **{f"{name}, one row": (build, *ONE_ROW, {}, {}) for name, build in TRANSFORMERS.items()},
    "ragged": (Mlp, models.ragged, models.squared, {}, {}),
    "branches": (models.Branching, *NUMBERS, {}, {}),
    "some looped": (models.SomeLooped, *NUMBERS, {}, {}),
    "unusual": (models.Unusual, *NUMBERS, {}, {}),
    "recurrent": (models.Recurrent, *NUMBERS, {}, {}),
    "recurrent, loop": (models.Recurrent, *NUMBERS, {}, LOOP),
    "loop": (models.Checkpointed, *NUMBERS, {}, LOOP),
    "loop in parts": (models.Checkpointed, *NUMBERS, {}, LOOP),
    "broken row": (Mlp, _with_a_broken_row, models.squared, {}, {}),
    "kept gathered": (Mlp, *NUMBERS, dict(reshard_after_forward=False), dict(physical_batch_size=2)),
    "by columns": (
        functools.partial(Mlp, 8),
        *NUMBERS,
        dict(shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1) if len(parameter) > 1 else None),
        {},
    ),
}


def _exact(name):
    build, data, loss, sharding, settings = EXACT[name]
    with mock.patch.object(clipper, "_WHOLE_GRADIENT_VALUES", 0 if name == "loop in parts" else 1 << 25):
        return trained(shard(built(build), **sharding), data(), loss, **settings)


def _in_parcels(name):
    """Parcels that end in the middle of chunks, as a large model's do."""
    with mock.patch.object(collectives, "_parcel_bytes", return_value=40 * dist.get_world_size()):
        return _exact(name)


def _hybrid():
    torch.manual_seed(
        dist.get_rank() // (dist.get_world_size() // 2)
    )  # The first replica's weights must win.
    return trained(shard(Mlp(), (2, dist.get_world_size() // 2)))


def _partly_sharded():
    model = built(Mlp)
    return trained(shard(model, ignored_params={model.first.weight, model.layers[1][0].bias}))


def _out_of_memory():
    """The last rank fails half-way through sending its first pass, which the others have by then added."""
    reductions = iter(range(10**6))
    real = exchange.Exchange.reduce

    def reduce(self, block, totals):
        if next(reductions) == 2 and dist.get_rank() == dist.get_world_size() - 1:
            raise torch.OutOfMemoryError("out of memory")
        real(self, block, totals)

    with mock.patch.object(exchange.Exchange, "reduce", reduce):
        return trained(shard(built(Mlp)))


def _mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.float32)
    model = built(Mlp)
    seen = set()
    for layer in model.layers:
        fully_shard(layer, mesh=models.mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        layer.register_forward_hook(lambda module, args, y: seen.add((y.dtype, module[0].weight.dtype)))
    return trained(fully_shard(model, mesh=models.mesh(), mp_policy=policy), steps=1), seen


def _noise(shape=(), **changes):
    model = shard(built(lambda: nn.Linear(4, 6001)), shape)
    settings = dict(noise_multiplier=3.0, max_grad_norm=1.0, batch_size=8, **changes)
    trainer = trainer_of(model, models.numbers(40), lambda model, batch: 0 * model(batch[0]), **settings)
    steps = []
    for _ in range(2):
        trainer.step()
        steps.append(torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()]))
    return torch.stack(steps), trainer.ledger.epsilon()


class _Watched(torch.utils.data.Dataset):
    def __init__(self):
        self.read = set()

    def __len__(self):
        return 12

    def __getitem__(self, i):
        self.read.add(i)
        return torch.eye(12)[i]


def _samples():
    """Row i's gradient is the i-th unit vector, so a step's sum says how often each row was in it."""
    model = shard(nn.Linear(12, 1, bias=False))
    data = _Watched()
    settings = dict(batch_size=3, steps=20, max_grad_norm=1.0, data_id="eye")
    trainer = trainer_of(model, data, lambda model, batch: model(batch), **settings)
    counts = []
    for _ in range(20):
        trainer.step()
        counts.append(3 * whole(model.weight.grad)[0])
    return torch.stack(counts), data.read


def _counting(method):
    real = getattr(collectives.Collectives, method)
    return mock.patch.object(collectives.Collectives, method, autospec=True, side_effect=real)


def _memory():
    """Return the most blocks of weights that were ever alive at once, and the collectives of one step."""
    alive = []
    most = 0
    real = exchange.Exchange.gather

    def gather(self, block, *, backward):
        nonlocal most
        tensors = real(self, block, backward=backward)
        alive.append(weakref.ref(max(tensors, key=torch.numel).untyped_storage()))
        most = max(most, sum(storage() is not None for storage in alive))
        return tensors

    model = built(Mlp)
    model.layers.extend(Mlp().layers)
    trainer = trainer_of(shard(model), models.numbers(8), optimizer=torch.optim.AdamW, physical_batch_size=4)
    with mock.patch.object(exchange.Exchange, "gather", gather):
        trainer.step()
    with (
        _counting("all_gather") as gathers,
        _counting("reduce_scatter") as reductions,
    ):
        trainer.step()
    moment = trainer.optimizer.state[model.first.weight]["exp_avg"].to_local()
    return most, gathers.call_count, reductions.call_count, len(moment)


def _evaluated():
    """Evaluate runs on rank 0 alone, and FSDP2's own forward pass on every rank between the steps."""
    x = models.numbers().tensors[0]
    model = shard(built(Mlp))
    seen = []
    evaluate = dpsgd.callbacks.Evaluate(lambda model: seen.append(model(x)), every=2)
    trainer = trainer_of(model, callbacks=[torch.no_grad()(lambda trainer: model(x)), evaluate])
    trainer.fit(progress=False)
    with torch.no_grad():
        return seen, model(x)


def _padding():
    """Return what each gathered weight's storage has beyond its values, when fresh memory is not blank."""
    model = shard(built(Mlp))
    trainer = trainer_of(model)
    real = collectives.Collectives.__init__

    def allocate(self, *args):
        real(self, *args)
        self._scratch.fill_(1)

    def beyond_the_values():
        state = model.state_dict().values()
        return torch.cat([torch.empty(0).set_(x.untyped_storage())[x.numel() :] for x in state])

    with mock.patch.object(collectives.Collectives, "__init__", allocate):
        return trainer.on_rank_zero(beyond_the_values)


def _resumable(folder, until, model=None, **changes):
    torch.manual_seed(5 if any(folder.glob("*.safetensors")) else 0)
    model = shard(Mlp()) if model is None else model()
    settings = dict(optimizer=torch.optim.AdamW, lr=0.01, steps=6, ema_decay=0.9, checkpoint_every=1)
    trainer = trainer_of(model, checkpoint=folder, **settings | changes)
    resumed = trainer.steps_taken
    while trainer.steps_taken < until:
        trainer.step()
    trainer.run_state.unlock()
    with trainer.averaged():
        return weights(model), resumed, len(trainer.ledger.charges)


def _hugging_face_trainer(folder, build, **changes):
    settings = dict(per_device_train_batch_size=3, max_steps=2, learning_rate=0.1, adam_epsilon=0.1)
    settings |= dict(lr_scheduler_type="constant", max_grad_norm=0.7, disable_tqdm=True, use_cpu=True)
    args = transformers.TrainingArguments(str(folder), save_steps=1, **settings | changes)
    rows = [
        dict(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids)) for (ids,) in models.tokens(6)
    ]
    data = dict(
        train_dataset=rows, eval_dataset=[rows[0] | dict(labels=rows[1]["labels"])], data_collator=_padded
    )
    return HuggingFaceTrainer(built(build), args, **data, noise_multiplier=0.0, delta=1e-5)


@contextmanager
def _sharding_on_cpus():
    """accelerate shards only on a GPU, so it is told that these CPUs are sharding."""
    real_init = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        real_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", init), warnings.catch_warnings(action="ignore"):
        yield dict(fsdp=True, fsdp_config=dict(version=2), ddp_backend="gloo")


def _hugging_face(folder):
    with _sharding_on_cpus() as sharding:
        first = _hugging_face_trainer(folder, models.gpt2, **sharding)
        first.train()
        sharding["fsdp_config"] = dict(version=2, state_dict_type="SHARDED_STATE_DICT")
        resumed = _hugging_face_trainer(folder, models.gpt2, **sharding)
        resumed.train(str(folder / "checkpoint-1"))
        resumed.save_model(str(folder / "final"))
    dist.barrier()
    saved = transformers.GPT2LMHeadModel.from_pretrained(folder / "final")
    recipes = list(first._rows._collate_fn._recipes.values())
    return isinstance(first.model, FSDPModule), recipes, weights(first.model), weights(saved)


def _best_adapter(folder):
    """The first of two steps is the best, by a metric that counts the steps."""
    best = dict(load_best_model_at_end=True, metric_for_best_model="step", greater_is_better=False)
    with _sharding_on_cpus() as sharding:
        trainer = _hugging_face_trainer(
            folder, models.lora, eval_strategy="steps", eval_steps=1, **best, **sharding
        )
        trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
        trainer.train()
    return weights(trainer.model)


def _padded(rows):
    fills = dict(input_ids=0, labels=-100, attention_mask=0)
    return {
        key: nn.utils.rnn.pad_sequence([row[key] for row in rows], True, fill) for key, fill in fills.items()
    }


def _refusals(folder):
    count = dist.get_world_size()
    ledger = Ledger(epsilon=9, delta=1e-5)

    def tensor_parallel(then_shard):
        both = models.mesh(count // 2, 2, names=("data", "tp"))
        model = built(lambda: Mlp(8))
        parallelize_module(model.first, both["tp"], ColwiseParallel())
        return fully_shard(model, mesh=both["data"]) if then_shard else model

    def tied_apart():
        model = built(Mlp)
        model.layers[1][0].weight = model.layers[0][0].weight
        return shard(model)

    def run_first():
        model = shard(Mlp())
        with torch.no_grad():
            model(torch.zeros(1, 4))
        return model

    def writing(model, batch):
        if dist.get_rank() == 1:
            model.layers[1][0].weight.data.mul_(2)
        return models.squared(model, batch)

    def failing(model, batch):
        if dist.get_rank() == 1:
            raise ValueError("a bad row")
        return models.squared(model, batch)

    def scaled(model, batch):
        return (1 + dist.get_rank()) * models.squared(model, batch)

    def damaged():
        if dist.get_rank() == 0:
            shutil.copytree(folder / "run", folder / "damaged")
            for path in (folder / "damaged").glob("shards-*/*00002-of*"):
                path.write_bytes(path.read_bytes()[:-1] + b"?")
        dist.barrier()
        _resumable(folder / "damaged", 6)

    def run(model, loss=models.squared):
        trainer_of(model, loss=loss, noise_multiplier=2.0, ledger=ledger).step()

    attempts = {
        "is under tensor parallelism": lambda: run(tensor_parallel(then_shard=True)),
        "(Linear) is under tensor parallelism": lambda: run(tensor_parallel(then_shard=False)),
        "pipeline": lambda: run(
            fully_shard(Mlp(), mesh=models.mesh(2, count // 2, names=("pp", "dp"))["dp"])
        ),
        "Shard their modules together": lambda: run(tied_apart()),
        "offload_policy": lambda: run(shard(Mlp(), offload_policy=CPUOffloadPolicy(pin_memory=False))),
        "is in training mode": lambda: run(shard(nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)))),
        "changes 'weight'": lambda: run(shard(Mlp()), writing),
        "before the model is first run": lambda: run(run_first()),
        "a bad row": lambda: run(shard(Mlp()), failing),
        "different gradients": lambda: run(shard(Mlp()), scaled),
        "dpsgd.Trainer": lambda: dpsgd.clipped_grad_sum(
            shard(Mlp()), models.squared, models.numbers().tensors, max_grad_norm=1
        ),
        "checksum": damaged,
    }
    said = {}
    for expected, attempt in attempts.items():
        with pytest.raises((ValueError, dpsgd.CheckpointError)) as error:
            attempt()
        said[expected] = str(error.value)
    return said, ledger.charges


def _cases(folder, until):
    count = dist.get_world_size()
    cases = {name: functools.partial(_exact, name) for name in EXACT} | dict(
        parcels=functools.partial(_in_parcels, "mlp"),
        parcels_by_columns=functools.partial(_in_parcels, "by columns"),
        hybrid=_hybrid,
        partly_sharded=_partly_sharded,
        out_of_memory=_out_of_memory,
        per_layer=lambda: trained(shard(built(Mlp)), clipping="per_layer"),
        mixed_precision=_mixed_precision,
        noise=_noise,
        seeded=functools.partial(_noise, seed=5),
        hybrid_noise=functools.partial(_noise, (2, count // 2)),
        banded=functools.partial(_noise, mechanism="banded", bands=2),
        samples=_samples,
        memory=_memory,
        evaluated=_evaluated,
        padding=_padding,
        resumed=functools.partial(_resumable, folder / "run", until),
    )
    cases["hugging_face"] = functools.partial(_hugging_face, folder / "hugging_face")
    cases["best_adapter"] = functools.partial(_best_adapter, folder / "best_adapter")
    cases["refusals"] = functools.partial(_refusals, folder)
    return {name: case for name, case in cases.items() if count in counts_for(name)}


def counts_for(case):
    if case in ON_FOUR_ALONE:
        return (4,)
    return COUNTS if case.removesuffix(", one row") in ON_BOTH else (2,)


def _run_cases(folder, until):
    results = {}
    for name, case in _cases(folder, until).items():
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="module")
def worlds(folder):
    """One run is begun unsharded, and goes on in each world."""
    _resumable(folder / "run", 1, Mlp)
    two, four = in_worlds(TRANSFORMERS.values(), (2, _run_cases, folder, 3), (4, _run_cases, folder, 5))
    return {2: two, 4: four}


@pytest.fixture
def results(worlds):
    def of(case, count=None):
        found = [results[case] for results in worlds[count or counts_for(case)[-1]]]
        for result in found:
            assert not isinstance(result, str), result
        return found

    return of


@functools.cache
def expected(name):
    build, data, loss, *_ = EXACT[name]
    return models.by_hand(built(build), data(), loss)


@pytest.mark.parametrize(("name", "count"), [(name, count) for name in EXACT for count in counts_for(name)])
def test_with_no_noise_the_weights_are_those_of_a_loop_over_examples(results, name, count):
    assert (expected(name) - weights(built(EXACT[name][0]))).norm() > 0.01
    for found in results(name, count):
        torch.testing.assert_close(found, expected(name), rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", ["hybrid", "partly_sharded", "out_of_memory"])
def test_each_row_counts_once_however_the_model_is_divided_or_a_rank_starts_again(results, case):
    for found in results(case):
        torch.testing.assert_close(found, expected("mlp"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "name", "count"),
    [("parcels", "mlp", 2), ("parcels", "mlp", 4), ("parcels_by_columns", "by columns", 2)],
)
def test_a_block_can_be_sent_in_many_parcels(results, case, name, count):
    for found in results(case, count):
        torch.testing.assert_close(found, expected(name), rtol=0, atol=1e-5)


def test_each_layer_can_have_a_bound_of_its_own(results):
    for found in results("per_layer"):
        torch.testing.assert_close(found, trained(built(Mlp), clipping="per_layer"), rtol=0, atol=1e-5)


def test_mixed_precision_computes_in_16_bits_and_updates_in_32(results):
    start = weights(built(Mlp))
    update = models.by_hand(built(Mlp), models.numbers(), models.squared, steps=1) - start
    for found, dtypes in results("mixed_precision"):
        assert dtypes == {(torch.bfloat16, torch.bfloat16)}
        assert found.dtype == torch.float32
        assert (found - start - update).norm() < 0.05 * update.norm()


@pytest.mark.parametrize("case", ["noise", "seeded", "hybrid_noise"])
def test_each_value_is_noised_once_and_the_ranks_independently(results, case):
    (noise, epsilon), *others = results(case)
    std = 3 / 8
    for part in (noise.flatten(), *noise[0].chunk(9)):
        assert float(part.std()) == pytest.approx(std, rel=5 / (2 * len(part)) ** 0.5)
    assert stats.kstest(noise.flatten().numpy() / std, "norm").pvalue > 1e-6
    runs = noise.flatten().unfold(0, 8, 1)  # Eight values in a row repeat only if their stream does.
    assert len(runs.unique(dim=0)) == len(runs)
    cells = noise * 8 / 2.0**-7
    assert torch.equal(cells, cells.round())
    alone = trainer_of(Mlp(), models.numbers(40), noise_multiplier=3.0, batch_size=8)
    alone.fit(progress=False)
    for other_noise, other_epsilon in others:
        assert torch.equal(other_noise, noise)
        assert other_epsilon == epsilon == alone.ledger.epsilon()


@pytest.mark.filterwarnings("ignore::dpsgd.NoSignalWarning")
def test_banded_noise_has_the_covariance_that_one_process_gives_it(results):
    with mock.patch(f"{__name__}.shard", lambda model, shape: model):
        alone, _ = _noise(mechanism="banded", bands=2)
    (noise, _), *_ = results("banded")
    assert alone.cov()[0, 1] < -0.02
    torch.testing.assert_close(noise.cov(), alone.cov(), rtol=0, atol=0.08 * float(alone.var()))


def test_a_rank_reads_only_its_own_rows_and_each_counts_once(results):
    found = results("samples")
    for rank, (counts, read) in enumerate(found):
        assert read <= set(range(12 * rank // len(found), 12 * (rank + 1) // len(found)))
        torch.testing.assert_close(counts, counts.round().clamp(0, 1))
        assert stats.binomtest(int(counts.round().sum()), 240, 0.25).pvalue > 1e-6


def test_a_rank_holds_few_blocks_and_ranks_in_step_share_their_collectives(results):
    found = results("memory")
    for most_alive, gathers, reductions, _ in found:
        assert most_alive <= 3  # Of seven: the root, the one in use, and one that is being dropped.
        assert gathers <= 13
        assert reductions == 7
    assert sum(rows for *_, rows in found) == 7


def test_a_gathered_weight_carries_nothing_of_earlier_sums(results):
    padding, _ = results("padding")
    assert len(padding) > 0
    assert not padding.any()


def test_the_model_can_be_evaluated_between_steps(results):
    model = built(Mlp)
    nn.utils.vector_to_parameters(expected("mlp"), model.parameters())
    outputs = model(models.numbers().tensors[0])
    for rank, (seen, last) in enumerate(results("evaluated")):
        assert len(seen) == (rank == 0)
        for found in (*seen, last):
            torch.testing.assert_close(found, outputs, rtol=0, atol=1e-5)


def test_a_run_resumes_on_other_numbers_of_ranks_and_without_sharding(worlds, folder):
    assert [worlds[count][-1]["resumed"][1:] for count in COUNTS] == [(1, 1), (3, 1)]
    assert len(list(folder.glob("run/shards-*"))) == 2
    assert {path.suffix for path in folder.glob("run/shards-*/*")} == {".safetensors"}
    with (
        mock.patch("pickle.load", side_effect=AssertionError),
        mock.patch("torch.load", side_effect=AssertionError),
    ):
        found, resumed, charges = _resumable(folder / "run", 6, Mlp)
    assert (resumed, charges) == (5, 1)
    torch.testing.assert_close(found, _resumable(folder / "whole", 6, Mlp)[0], rtol=0, atol=1e-5)


def test_the_hugging_face_trainer_shards_pads_resumes_and_saves(results):
    adam = functools.partial(torch.optim.Adam, eps=0.1)
    exact = trained(built(models.gpt2), models.tokens(6), models.next_token, adam, lr=0.1)
    for is_sharded, recipes, *both in results("hugging_face"):
        assert is_sharded
        assert all(recipes)
        for found in both:
            torch.testing.assert_close(found, exact, rtol=0, atol=1e-5)


def test_its_checkpoints_are_sharded_and_resume_in_one_process_without_pickle(results, folder, tmp_path):
    (*_, sharded), _ = results("hugging_face")
    checkpoint = folder / "hugging_face/checkpoint-1"
    assert {path.suffix for path in checkpoint.rglob("*.*")} == {".json", ".safetensors"}
    assert len(list(checkpoint.glob("sharded/shards-*/*"))) == 2
    trainer = _hugging_face_trainer(tmp_path, models.gpt2, per_device_train_batch_size=6, save_strategy="no")
    with (
        mock.patch("pickle.load", side_effect=AssertionError),
        mock.patch("torch.load", side_effect=AssertionError),
        warnings.catch_warnings(action="ignore"),
    ):
        trainer.train(str(checkpoint))
    assert len(trainer.ledger.charges) == 1
    torch.testing.assert_close(weights(trainer.model), sharded, rtol=0, atol=1e-5)


def test_it_saves_no_frozen_base_and_loads_the_best_adapter(results, folder):
    adam = functools.partial(torch.optim.Adam, eps=0.1)
    exact = trained(built(models.lora), models.tokens(6), models.next_token, adam, lr=0.1, steps=1)
    for found in results("best_adapter"):
        torch.testing.assert_close(found, exact, rtol=0, atol=1e-5)
    path, _ = folder.glob("best_adapter/checkpoint-1/sharded/shards-*/*")
    saved = [name for name in safetensors.torch.load_file(path) if name.startswith("model/")]
    assert saved
    assert all("lora_" in name for name in saved)


def test_what_cannot_be_trained_is_refused_on_every_rank_before_any_charge(worlds):
    for results in worlds[2]:
        assert not isinstance(results["refusals"], str), results["refusals"]
        said, charges = results["refusals"]
        assert {words: text for words, text in said.items() if words not in text} == {}
        assert not charges


@pytest.mark.parametrize(
    ("name", "words"), [("FullyShardedDataParallel", "FSDP1"), ("DeepSpeedEngine", "DeepSpeed")]
)
def test_other_sharding_is_refused_by_name(name, words):
    with pytest.raises(dpsgd.UnsafeModel, match=f"{words}.*fully_shard"):
        trainer_of(type(name, (Mlp,), {})())


@pytest.mark.parametrize("second", [1e3, torch.nan, torch.inf])
def test_a_gradient_that_changes_after_it_is_measured_stays_within_the_bound(second):
    store = mock.Mock(bucket_of={"a": 0, "b": 1})
    sums = StreamedSum({"a": torch.zeros(5), "b": torch.zeros(5)}, 1.0, "flat", store)
    sizes = iter([1.0, 1.0, second, 1.0])
    sums.add_in_parts(lambda take: [take(Weight(name), torch.full((5,), next(sizes))) for name in "ab"])
    sent = torch.cat([total for call in store.add.call_args_list for total in call.args[1].values()])
    assert 0.7 < sent.norm() <= 1 + 1e-6

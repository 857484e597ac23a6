"""The Hugging Face trainer, against dpsgd.Trainer and by its own ledger."""

import json
import math
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import dpsgd
from accountants import BudgetExceeded, Gaussian, Ledger, Poisson, epsilon
from dpsgd.integrations.transformers import Trainer
from tests.processes import on_ranks

ROWS = 12
EXACT = dict(noise_multiplier=0.0, delta=1e-5)
BUDGET = dict(epsilon=3.0, delta=1e-5)


def gpt2(dropout=0.0, lora=False):
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = dict(
        vocab_size=40, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))
    adapters = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters) if lora else model


def texts(count=ROWS, seed=1):
    """Of two lengths, with unequal numbers of labelled tokens."""
    source, rows = torch.Generator().manual_seed(seed), []
    for i in range(count):
        ids = torch.randint(40, (6 + 2 * (i % 2),), generator=source)
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < i % 4, -100)})
    return rows


def padded(rows):
    pad = lambda key, value: nn.utils.rnn.pad_sequence([r[key] for r in rows], True, value)  # noqa: E731
    return {"input_ids": pad("input_ids", 0), "labels": pad("labels", -100)}


def make(folder, model=None, privacy=BUDGET, kind=Trainer, extra=None, **changes):
    settings = dict(per_device_train_batch_size=4, max_steps=4, optim="sgd", learning_rate=0.5, use_cpu=True)
    settings |= dict(lr_scheduler_type="constant", max_grad_norm=2.0, save_strategy="no", disable_tqdm=True)
    args = transformers.TrainingArguments(str(folder), **settings | changes)
    extra = dict(train_dataset=texts(), data_collator=padded) | (extra or {})
    return kind(gpt2() if model is None else model, args, **extra, **privacy)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def reference(model, loss=lambda model, batch: model(**batch).loss, **changes):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    settings = dict(batch_size=ROWS, steps=4, max_grad_norm=2.0) | EXACT | changes
    dpsgd.Trainer(model, optimizer, texts(), loss, **settings).fit(progress=False)
    return weights(model)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("size", "accumulation"), [(ROWS, 1), (4, 3), (100, 1)])
def test_it_has_the_trainers_weights_with_the_noise_off(tmp_path, lora, size, accumulation):
    batch = dict(per_device_train_batch_size=size, gradient_accumulation_steps=accumulation)
    trainer = make(tmp_path, gpt2(lora=lora), EXACT, **batch)
    trainer.train()
    assert (weights(trainer.model) - weights(gpt2(lora=lora))).norm() > 0.01
    torch.testing.assert_close(weights(trainer.model), reference(gpt2(lora=lora)), rtol=0, atol=1e-5)


def test_with_one_seed_it_has_the_trainers_samples_dropout_and_noise(tmp_path):
    """The noised gradient is far over the bound, so this also shows that it is not clipped again."""
    privacy = dict(noise_multiplier=0.2, delta=1e-5, seed=5)
    model = gpt2(0.1)
    optimizers = torch.optim.SGD(model.parameters(), lr=0.5), None  # The noise follows the parameters' order.
    trainer = make(tmp_path, model, privacy, extra=dict(optimizers=optimizers))
    trainer.train()
    expected = reference(gpt2(0.1), batch_size=4, **privacy)
    torch.testing.assert_close(weights(trainer.model), expected, rtol=0, atol=1e-4)
    assert trainer.statement().seeded


def summed(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[0, :-1], labels[0, 1:], reduction="sum") / num_items_in_batch


class Doubled(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs)
        self.log({"raw": loss})
        return 2 * loss


def test_a_loss_function_gets_the_examples_own_count_of_tokens(tmp_path):
    trainer = make(
        tmp_path, None, EXACT, extra=dict(compute_loss_func=summed), per_device_train_batch_size=ROWS
    )
    trainer.train()
    own = lambda m, b: summed(m(b["input_ids"]), b["labels"], (b["labels"] >= 0).sum())  # noqa: E731
    torch.testing.assert_close(weights(trainer.model), reference(gpt2(), own), rtol=0, atol=1e-5)


def test_an_overridden_loss_is_used_and_what_it_logs_is_dropped(tmp_path):
    trainer = make(tmp_path, None, EXACT, Doubled, per_device_train_batch_size=ROWS)
    with pytest.warns(UserWarning, match="compute_loss logs is private"):
        trainer.train()
    expected = reference(gpt2(), lambda model, batch: 2 * model(**batch).loss)
    torch.testing.assert_close(weights(trainer.model), expected, rtol=0, atol=1e-5)
    assert not any("raw" in line for line in trainer.state.log_history)


class Idle(nn.Module):
    """Its gradient is zero, so its weights are minus the sum of the noise."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(20_000))

    def forward(self, input_ids, labels):
        return {"loss": 0 * self.weight.sum() * input_ids.sum()}


def noise_of(folder, resume=None, **changes):
    trainer = make(folder, Idle(), dict(noise_multiplier=1.5, delta=1e-5), learning_rate=1.0, **changes)
    trainer.train(resume)
    return weights(trainer.model)


@pytest.mark.parametrize(("size", "accumulation"), [(1, 1), (2, 3)])
def test_the_noise_is_right_and_owes_nothing_to_the_global_seed(tmp_path, size, accumulation):
    batch = dict(per_device_train_batch_size=size, gradient_accumulation_steps=accumulation, max_steps=9)
    first, second = noise_of(tmp_path, **batch), noise_of(tmp_path, **batch)
    assert float(first.std()) == pytest.approx(1.5 * 2.0 * 3 / (size * accumulation), rel=0.03)
    assert abs(float(F.cosine_similarity(first, second, dim=0))) < 0.04


def test_the_logs_have_epsilon_and_evaluation_but_nothing_private(tmp_path):
    settings = dict(max_steps=-1, num_train_epochs=2, logging_steps=1, eval_strategy="epoch")
    trainer = make(tmp_path, extra=dict(eval_dataset=texts(5, seed=2)), **settings)
    output = trainer.train()
    history = trainer.state.log_history
    assert not {"loss", "grad_norm", "train_loss"} & {
        key for line in (*history, output.metrics) for key in line
    }
    assert math.isnan(output.training_loss)
    assert sum("eval_loss" in line for line in history) == 2
    (plan,) = trainer.ledger.charges
    step = plan.event
    assert plan == Poisson(4 / ROWS, step.event) * 6
    assert all(2.97 <= line["planned_epsilon"] <= 3 for line in history if "eval_loss" in line)
    for line in (line for line in history if "eval_loss" not in line):
        assert 1 - 1e-9 <= line["epsilon"] / epsilon(step * line["step"], delta=1e-5) < 1.005
    assert 2.97 <= history[-1]["epsilon"] <= 3


class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt


def crashed(folder, model=None, privacy=BUDGET, **changes):
    """One step after a checkpoint."""
    saving = dict(save_strategy="steps", save_steps=2) | changes
    trainer = make(folder, model, privacy, extra=dict(callbacks=[Crash()]), **saving)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    return trainer


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_has_the_weights_of_an_unbroken_one(tmp_path, lora):
    crashed(tmp_path, gpt2(lora=lora), EXACT, per_device_train_batch_size=ROWS)
    trainer = make(tmp_path, gpt2(lora=lora), EXACT, per_device_train_batch_size=ROWS)
    trainer.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(trainer.model), reference(gpt2(lora=lora)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_resumed_run_ends_at_the_planned_epsilon(tmp_path, in_a_file):
    def privacy():
        path = tmp_path / "ledger.json" if in_a_file else None
        return dict(epsilon=3.0, ledger=Ledger(**BUDGET, path=path, arithmetic="planned"))

    first = crashed(tmp_path, privacy=privacy())
    second = make(tmp_path, privacy=privacy(), logging_steps=1)
    second.train(resume_from_checkpoint=True)
    assert second.ledger.charges == first.ledger.charges
    assert len(second.ledger.charges) == 1
    assert 2.97 <= second.ledger.epsilon() <= 3.0
    with pytest.raises(BudgetExceeded, match="redoing its steps is a new charge"):
        second.train(resume_from_checkpoint=True)
    with pytest.raises(BudgetExceeded):
        second.train()


def test_a_ledger_file_knows_of_every_checkpoint(tmp_path):
    privacy = dict(
        noise_multiplier=1.0, ledger=Ledger(epsilon=math.inf, delta=1e-5, path=tmp_path / "l.json")
    )
    crashed(tmp_path, privacy=privacy, save_steps=1)
    make(tmp_path, privacy=privacy).train(str(tmp_path / "checkpoint-1"))
    step = Poisson(4 / ROWS, Gaussian(1.0))
    assert privacy["ledger"].epsilon() == pytest.approx(epsilon(step * 5, delta=1e-5), rel=1e-3)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_resumed_run_draws_new_noise(tmp_path, seed):
    privacy = dict(noise_multiplier=1.5, delta=1e-5, seed=seed)
    crashed(tmp_path, Idle(), privacy, learning_rate=1.0)
    trainer = make(tmp_path, Idle(), privacy, learning_rate=1.0)
    trainer.train(resume_from_checkpoint=True)
    assert float(weights(trainer.model).std()) == pytest.approx(1.5 * 2.0 * 2 / 4, rel=0.03)


def test_more_steps_are_a_new_charge_unless_epsilon_was_fixed(tmp_path):
    privacy = dict(noise_multiplier=1.0, delta=1e-5)
    make(tmp_path / "a", privacy=privacy, save_strategy="steps").train()
    longer = make(tmp_path / "a", privacy=privacy, max_steps=7)
    longer.train(resume_from_checkpoint=True)
    expected = epsilon(Poisson(4 / ROWS, Gaussian(1.0)) * 7, delta=1e-5)
    assert longer.ledger.epsilon() == pytest.approx(expected, rel=1e-3)


def test_a_checkpoint_keeps_no_weights_of_the_run_that_had_its_folder_before(tmp_path):
    make(tmp_path, privacy=EXACT, max_steps=1, save_strategy="steps").train()
    checkpoint = tmp_path / "checkpoint-1"
    (checkpoint / "sharded").mkdir()
    (checkpoint / "notes.txt").touch()
    make(tmp_path, gpt2(lora=True), max_steps=1, save_strategy="steps", save_only_model=True).train()
    left = {path.name for path in checkpoint.iterdir()}
    assert left.isdisjoint({"model.safetensors", "optimizer.pt", "sharded"})
    assert {"adapter_model.safetensors", "trainer_state.json", "privacy.json", "notes.txt"} <= left


@pytest.mark.parametrize("lora", [False, True])
def test_a_saved_model_loads_no_weights_of_the_run_that_had_its_folder_before(tmp_path, lora):
    def train_and_save(model, privacy):
        trainer = make(tmp_path, model, privacy, max_steps=1)
        trainer.train()
        trainer.save_model()
        return {path.name for path in tmp_path.iterdir()} & {"model.safetensors", "adapter_model.safetensors"}

    (theirs,) = train_and_save(gpt2(lora=not lora), EXACT)
    with pytest.warns(UserWarning, match=f"held {theirs}.*does not cover"):
        (ours,) = train_and_save(gpt2(lora=lora), BUDGET)
    assert ours != theirs
    assert train_and_save(gpt2(lora=lora), BUDGET) == {ours}
    assert [path.name for path in (tmp_path / "_earlier").glob("*/*.safetensors")] == [theirs]


def test_an_earlier_runs_weights_are_set_aside_before_anything_is_pushed(tmp_path):
    (tmp_path / "model.safetensors").touch()
    trainer = make(tmp_path, gpt2(lora=True), max_steps=1)
    trainer.args.push_to_hub = True  # Only now, so that no repository is made. Nothing is saved or sent.
    with pytest.warns(UserWarning, match="held model.safetensors"):
        trainer.train()
    assert not (tmp_path / "model.safetensors").exists()


def test_the_best_model_is_never_another_runs(tmp_path):
    """The first step is the best, and only the earlier run has saved it."""
    make(tmp_path, privacy=EXACT, max_steps=1, save_strategy="steps").train()
    best = dict(load_best_model_at_end=True, metric_for_best_model="step", greater_is_better=False)
    every = dict(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=2, max_steps=2)
    trainer = make(tmp_path, extra=dict(eval_dataset=texts(1, seed=2)), **best, **every)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    with pytest.raises(dpsgd.CheckpointError, match="checkpoint-1 is of another run"):
        trainer.train()


def test_a_finished_run_takes_no_further_step(tmp_path):
    first = make(tmp_path, save_strategy="steps")
    first.train()
    second = make(tmp_path)
    second.train(resume_from_checkpoint=True)
    assert torch.equal(weights(first.model), weights(second.model))
    assert second.statement() == first.statement()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(max_steps=5), "planned for 4 steps, not 5"),
        (dict(max_grad_norm=1.0), "max_grad_norm is 1.0, not 2.0"),
        (dict(gradient_accumulation_steps=2), "batch_size is 8, not 4"),
        (dict(extra=dict(train_dataset=texts(13))), "units is 13, not 12"),
        (dict(privacy=BUDGET | dict(epsilon=8.0)), "epsilon is 8.0, not 3.0"),
        (dict(privacy=BUDGET | dict(seed=1)), "seed is new"),
    ],
)
def test_a_changed_plan_is_not_resumed(tmp_path, changes, message):
    crashed(tmp_path)
    with pytest.raises(dpsgd.CheckpointError, match=message):
        make(tmp_path, **changes).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "has no ledger"),
        (lambda path: path.write_text(path.read_text()[:99]), "cannot be read"),
        (lambda path: path.write_text(path.read_text().replace('"line"', '"lane"')), "corrupt"),
        (
            lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2})),
            "upgr",
        ),
        (lambda path: path.with_name("trainer_state.json").unlink(), "cut short"),
        (lambda path: shutil.rmtree(path.parent), "no checkpoint"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage, message):
    crashed(tmp_path)
    damage(tmp_path / "checkpoint-2" / "privacy.json")
    with pytest.raises(dpsgd.CheckpointError, match=message):
        make(tmp_path).train(resume_from_checkpoint=True)


def test_a_saved_model_has_its_statement_and_no_seed(tmp_path):
    trainer = make(tmp_path, privacy=BUDGET | dict(seed=987654321))
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "privacy.json").read_text())["statement"] == str(trainer.statement())
    assert not [path for path in tmp_path.iterdir() if b"987654321" in path.read_bytes()]
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert torch.equal(weights(loaded), weights(trainer.model))


def test_one_row_moves_a_step_by_no_more_than_the_bound(tmp_path):
    """The row is the longest, and the collator mixes examples."""

    def mixing(rows):
        batch = padded(rows)
        return batch | {"input_ids": batch["input_ids"].roll(1, 0)}

    def after(rows):
        extra, privacy = dict(train_dataset=rows, data_collator=mixing), EXACT | dict(units=ROWS)
        trainer = make(tmp_path, None, privacy, extra=extra, max_steps=1, per_device_train_batch_size=ROWS)
        trainer.train()
        return weights(trainer.model)

    ids = torch.arange(16)
    moved = (after([{"input_ids": ids, "labels": ids}, *texts()]) - after(texts())).norm()
    assert 0.1 < moved / (0.5 * 2.0 / ROWS) <= 1 + 1e-4


@pytest.mark.parametrize(
    "setting",
    [
        dict(fp16=True),
        dict(auto_find_batch_size=True),
        dict(torch_compile=True),
        dict(train_sampling_strategy="group_by_length")
        if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
        else dict(group_by_length=True),
        dict(data_seed=1),
        dict(include_num_input_tokens_seen="all"),
        dict(max_grad_norm=0.0),
        dict(optim="lomo"),
        dict(debug="underflow_overflow"),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is .*[;,] "):
        make(tmp_path, **setting)


def test_other_misuses_are_refused(tmp_path):
    class Stepping(transformers.Trainer):
        def training_step(self, *args): ...

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self): ...

    seeded = lambda rows: padded(rows)  # noqa: E731
    seeded.seed = 1
    with pytest.raises(TypeError, match=r"Stepping has its own training_step.*compute_loss"):
        make(tmp_path, kind=type("Mixed", (Trainer, Stepping), {}))
    with pytest.raises(TypeError, match="len"):
        make(tmp_path, extra=dict(train_dataset=Stream())).train()
    with pytest.raises(ValueError, match="collator has seed=1"):
        make(tmp_path, extra=dict(data_collator=seeded))
    with pytest.raises(ValueError, match="split_batches"):
        make(tmp_path, accelerator_config={"split_batches": True})
    with pytest.raises(ValueError, match="every trial costs"):
        make(tmp_path).hyperparameter_search()
    with pytest.raises(ValueError, match="noise_multiplier"):
        make(tmp_path, privacy={})


def test_evaluating_on_the_training_rows_warns(tmp_path):
    rows = texts()
    held = torch.utils.data.Subset(rows, [0, 1])
    with pytest.warns(UserWarning, match="eval_dataset has rows of train_dataset"):
        make(tmp_path, extra=dict(train_dataset=rows, eval_dataset={"some": held})).train()


def test_examples_of_many_lengths_get_advice(tmp_path):
    rows = [
        {"input_ids": torch.ones(2 + i % 14).long(), "labels": torch.ones(2 + i % 14).long()}
        for i in range(32)
    ]
    with pytest.warns(dpsgd.SlowPathWarning, match="pad_to_multiple_of"):
        make(tmp_path, extra=dict(train_dataset=rows), per_device_train_batch_size=32, max_steps=1).train()


def as_a_rank(folder):
    both = dict(per_device_train_batch_size=ROWS // 2, ddp_backend="gloo")
    crashed(folder / "exact", None, EXACT, **both)
    exact = make(folder / "exact", None, EXACT, **both)
    exact.train(resume_from_checkpoint=True)
    noise = noise_of(folder / "noise", per_device_train_batch_size=2, ddp_backend="gloo")
    return weights(exact.model).numpy(), noise.numpy()


def test_two_ranks_resume_and_have_the_weights_and_the_noise_of_one(tmp_path):
    (exact, noise), (_, other) = on_ranks(2, as_a_rank, tmp_path)
    torch.testing.assert_close(torch.from_numpy(exact), reference(gpt2()), rtol=0, atol=1e-5)
    assert (noise == other).all()
    assert noise.std() == pytest.approx(1.5 * 2.0 * 2 / 4, rel=0.03)


def test_a_run_that_stops_early_reports_its_whole_plan(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    assert make(tmp_path, extra=dict(callbacks=[Stop()])).train().metrics["epsilon"] >= 2.97


def test_a_copy_of_a_run_writes_no_checkpoint_that_the_ledger_cannot_cover(tmp_path):
    def privacy():
        return dict(epsilon=3.0, ledger=Ledger(**BUDGET, path=tmp_path / "l.json", arithmetic="planned"))

    class Overtaken(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                make(tmp_path / "a", privacy=privacy()).train(resume_from_checkpoint=True)

    crashed(tmp_path / "a", privacy=privacy())
    slow = make(tmp_path / "b", privacy=privacy(), extra=dict(callbacks=[Overtaken()]), save_strategy="steps")
    with pytest.raises(BudgetExceeded):
        slow.train(str(tmp_path / "a/checkpoint-2"))
    assert not list((tmp_path / "b").iterdir())


USERS = [f"user {i % 5}" for i in range(ROWS)]


def of_users():
    return [row | {"user": user} for row, user in zip(texts(), USERS, strict=True)]


@pytest.mark.parametrize(("unit_ids", "unused"), [(USERS, True), ("user", True), ("user", False)])
def test_a_persons_rows_are_one_batch_that_is_clipped_as_one(tmp_path, unit_ids, unused):
    settings = dict(per_device_train_batch_size=5, max_steps=1, max_grad_norm=0.1)
    privacy = EXACT | dict(unit_ids=unit_ids)
    extra = dict(train_dataset=of_users())
    trainer = make(tmp_path, None, privacy, extra=extra, remove_unused_columns=unused, **settings)
    trainer.train()

    model = gpt2()
    expected = weights(model)
    for person in range(5):
        grads = torch.autograd.grad(model(**padded(texts()[person::5])).loss, list(model.parameters()))
        expected -= 0.5 * 0.1 / 5 * F.normalize(torch.cat([grad.flatten() for grad in grads]), dim=0)
    torch.testing.assert_close(weights(trainer.model), expected, rtol=0, atol=1e-6)


def test_a_step_takes_a_fresh_few_of_one_persons_rows_at_a_time(tmp_path):
    seen = []

    def collate(rows):
        seen.append(frozenset(row["row"] for row in rows))
        return transformers.default_data_collator(
            [{k: row[k] for k in ("input_ids", "labels")} for row in rows]
        )

    rows = [row | {"row": i} for i, row in enumerate(texts())]
    privacy = EXACT | dict(unit_ids=[i // 6 for i in range(ROWS)], rows_per_unit=2)
    extra = dict(train_dataset=rows, data_collator=collate)  # It cannot join rows of two lengths.
    make(tmp_path, None, privacy, extra=extra, remove_unused_columns=False, max_steps=8).train()
    assert all(len(rows) <= 2 and len({row // 6 for row in rows}) == 1 for rows in seen)
    assert len({rows for rows in seen if len(rows) == 2}) > 2


def test_a_run_over_people_counts_them_and_resumes_only_as_it_was(tmp_path):
    privacy = BUDGET | dict(unit_ids=USERS, rows_per_unit=2)
    settings = dict(per_device_train_batch_size=2, max_steps=-1, num_train_epochs=2)
    crashed(tmp_path, privacy=privacy, **settings)
    for changed, message in [
        (BUDGET, "unit_ids is missing"),
        (privacy | dict(rows_per_unit=3), "is 3, not 2"),
    ]:
        with pytest.raises(dpsgd.CheckpointError, match=message):
            make(tmp_path, privacy=changed, **settings).train(resume_from_checkpoint=True)

    trainer = make(tmp_path, privacy=privacy, **settings)
    trainer.train(resume_from_checkpoint=True)
    (plan,) = trainer.ledger.charges
    assert plan == Poisson(2 / 5, plan.event.event) * 6
    statement = trainer.statement()
    assert (statement.people, statement.units) == (True, 5)
    assert "at most 2 of a person's rows" in str(statement)
    assert "user 0" not in (tmp_path / "checkpoint-2/privacy.json").read_text()


def test_evaluating_on_a_slice_or_on_the_same_people_warns(tmp_path):
    rows = of_users()
    trainer = make(tmp_path, privacy=BUDGET | dict(unit_ids="user"), extra=dict(train_dataset=rows))
    for held in ([row | {"user": "user 1"} for row in texts(2, seed=3)], rows[:2]):
        with pytest.warns(UserWarning, match="eval_dataset has rows of train_dataset"):
            trainer.evaluate(held)


@pytest.mark.parametrize(
    "options", [dict(mechanism="banded", bands=2), dict(mechanism="banded"), dict(max_batch_size=11)]
)
def test_a_mechanisms_options_are_taken_and_resumed(tmp_path, options):
    first = crashed(tmp_path, privacy=BUDGET | options)
    second = make(tmp_path, privacy=BUDGET | options)
    second.train(resume_from_checkpoint=True)
    assert second.ledger.charges == first.ledger.charges
    terms = json.loads((tmp_path / "checkpoint-2/privacy.json").read_text())["terms"]
    assert options.items() <= terms.items()


@pytest.mark.filterwarnings("ignore::dpsgd.NoSignalWarning")
def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    trainer = make(tmp_path, privacy=dict(noise_multiplier=1e4, delta=1e-5), learning_rate=1e38, max_steps=1)
    for publish in (trainer.train, trainer.save_model):
        with pytest.raises(dpsgd.NotFinite):
            publish()
    assert not list(tmp_path.iterdir())


def test_a_run_with_every_label_masked_says_so_and_logs_none_of_it(tmp_path):
    rows = [row | {"labels": torch.full_like(row["labels"], -100)} for row in texts()]
    trainer = make(
        tmp_path, extra=dict(train_dataset=rows), per_device_train_batch_size=ROWS, logging_steps=1
    )
    with pytest.warns(dpsgd.NoSignalWarning, match="masked"):
        trainer.train()
    assert "masked" not in f"{trainer.state.log_history} {trainer.statement()}"

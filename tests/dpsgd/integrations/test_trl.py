"""TRL's trainers made private, against TRL's own on one example at a time, and on neighbouring data sets."""

import copy
import json
import random
import warnings

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import dpsgd
from dpsgd.integrations.transformers import Trainer
from dpsgd.integrations.trl import DPOTrainer, SFTTrainer

WORDS = ["<end>", "user", "assistant", *"abcdefghijkl"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ' ' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + ' <end> ' }}{% endgeneration %}{% else %}{{ m.content + ' ' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant ' }}{% endif %}"
)
EXACT = dict(noise_multiplier=0.0, delta=1e-5)
BUDGET = dict(epsilon=8.0, delta=1e-5)
BOUND = 0.05
RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if RENAMED else "gradient_checkpointing"
STOCK = {SFTTrainer: (trl.SFTTrainer, trl.SFTConfig), DPOTrainer: (trl.DPOTrainer, trl.DPOConfig)}

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "error::dpsgd.NoSignalWarning")


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    )


def llama(seed=0, family="llama", **changes):
    torch.manual_seed(seed)
    sizes = dict(vocab_size=len(WORDS), hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.3)
    config = transformers.AutoConfig.for_model(family, **sizes | changes, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config)


def lora(**changes):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **changes)


def records(kind, count=4, seed=0, longest=9):
    source = random.Random(seed)

    def says(role):
        return [{"role": role, "content": " ".join(source.choices(WORDS[3:], k=source.randint(2, longest)))}]

    if kind is SFTTrainer:
        return [{"messages": says("user") + says("assistant")} for _ in range(count)]
    return [
        {"prompt": says("user"), "chosen": says("assistant"), "rejected": says("assistant")}
        for _ in range(count)
    ]


def make(kind, folder, rows, privacy=EXACT, model=None, extra=None, **changes):
    """With no privacy settings, this is TRL's own trainer."""
    stock, config = STOCK[kind]
    settings = dict(per_device_train_batch_size=64, max_steps=1, optim="sgd", learning_rate=1.0, bf16=False)
    settings |= dict(max_grad_norm=BOUND, save_strategy="no", disable_tqdm=True, use_cpu=True)
    settings |= {CHECKPOINTING: False}
    extra = dict(extra or {})
    if kind is DPOTrainer and "peft_config" not in extra:
        extra.setdefault("ref_model", llama(seed=1).eval())
    return (kind if privacy else stock)(
        model=llama() if model is None else model,
        args=config(str(folder), **settings | changes),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **copy.deepcopy(extra),
        **privacy,
    )


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def update(trainer):
    before = weights(trainer.model)
    trainer.train()
    return before - weights(trainer.model)


CASES = {
    "chat": (SFTTrainer, {}),
    "answers": (SFTTrainer, dict(assistant_only_loss=True, extra=dict(peft_config=lora()))),
    # Transformers 5.0 counts a row's first label as a token, unless padding_free or the answers mask it.
    "dft": (SFTTrainer, dict(loss_type="dft", padding_free=True, max_length=None, assistant_only_loss=True)),
    "pairs": (DPOTrainer, {}),
    "adapter off": (DPOTrainer, dict(extra=dict(peft_config=lora(init_lora_weights=False)))),
    "precomputed": (DPOTrainer, dict(precompute_ref_log_probs=True, loss_type=["ipo", "hinge"])),
    "weighted": (DPOTrainer, dict(use_weighting=True, ld_alpha=0.5)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_examples_gradient_is_trls_own(tmp_path, name):
    """The bound is out of reach, so that the gradients' sizes are compared too."""
    kind, changes = CASES[name]
    rows = records(kind, 3)
    ours = update(make(kind, tmp_path, rows, max_grad_norm=1e4, **changes))
    alone = [update(make(kind, tmp_path, [row], {}, max_grad_norm=1e4, **changes)) for row in rows]
    expected = torch.stack(alone).mean(0)
    assert (ours - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", dict(final_logit_softcapping=1.0, head_dim=8)),
        ("mixtral", dict(num_local_experts=3, router_aux_loss_coef=0.5)),
    ],
)
@pytest.mark.filterwarnings("ignore::dpsgd.SlowPathWarning")
def test_capped_logits_and_a_routers_loss_are_trls_own(tmp_path, family, settings):
    rows = records(SFTTrainer, 1)
    ours, stock = (
        update(make(SFTTrainer, tmp_path, rows, privacy, llama(0, family, **settings), max_grad_norm=1e4))
        for privacy in (EXACT, {})
    )
    assert (ours - stock).norm() < 1e-3 * stock.norm()


@pytest.mark.parametrize("kind", STOCK)
def test_a_persons_rows_are_one_batch_of_trls_clipped_as_one(tmp_path, kind):
    rows = records(kind)
    ids = ["ann", "bo", "ann", "ann"]
    by_ids = make(kind, tmp_path, rows, EXACT | dict(unit_ids=ids))
    named = [row | {"user": user} for row, user in zip(rows, ids, strict=True)]
    by_column = make(kind, tmp_path, named, EXACT | dict(unit_ids="user"))
    expected = sum(update(make(kind, tmp_path, own, {})) for own in ([rows[1]], [rows[0], *rows[2:]])) / 2
    for trainer in (by_ids, by_column):
        assert (update(trainer) - expected).norm() < 1e-3 * expected.norm()
        assert (trainer.statement().people, trainer.statement().units) == (True, 2)


@pytest.mark.parametrize("name", ["chat", "adapter off", "precomputed"])
def test_a_neighbour_moves_a_step_by_the_bound_and_changes_no_log(tmp_path, name):
    kind, changes = CASES[name]
    rows = records(kind, 6)
    longest = records(kind, 1, seed=5, longest=60)
    runs = [
        make(kind, tmp_path, data, EXACT | dict(units=6), logging_steps=1, **changes)
        for data in (rows, longest + rows)
    ]
    moved = (update(runs[0]) - update(runs[1])).norm()
    assert 0.5 < moved / (BOUND / 6) <= 1 + 1e-3

    def untimed(trainer):
        lines = trainer.state.log_history
        return [{key: value for key, value in line.items() if "train_" not in key} for line in lines]

    assert untimed(runs[0]) == untimed(runs[1])


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.filterwarnings("error::dpsgd.SlowPathWarning")
def test_trls_defaults_train_evaluate_save_and_resume_with_nothing_private_written(tmp_path, kind):
    def trainer():
        settings = dict(per_device_train_batch_size=4, max_steps=2, logging_steps=1, save_steps=1)
        config = STOCK[kind][1](str(tmp_path), use_cpu=True, eval_strategy="steps", **settings)
        assert config.bf16
        return kind(
            model=llama(),
            args=config,
            train_dataset=datasets.Dataset.from_list(records(kind, 12)),
            eval_dataset=datasets.Dataset.from_list(records(kind, 2, seed=1)),
            processing_class=tokenizer(),
            peft_config=lora(),
            **BUDGET,
        )

    first = trainer()
    assert update(first).norm() > 0
    history = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())["log_history"]
    keys = {key for line in history for key in line}
    of_training = {key for key in keys if not key.startswith("eval_")}
    assert of_training == {"epoch", "step", "learning_rate", "epsilon", "planned_epsilon"}
    assert "eval_num_tokens" not in keys
    assert history[-1]["eval_entropy"] > 0
    assert (tmp_path / "README.md").read_text().count(str(first.statement())) == 1

    second = trainer()
    second.train(str(tmp_path / "checkpoint-2"))
    assert second.statement() == first.statement()
    assert torch.equal(weights(second.model), weights(first.model))


@pytest.mark.parametrize("kind", [SFTTrainer, DPOTrainer])
def test_trls_default_checkpointing_stays_on_the_fast_route(tmp_path, kind):
    trainer = make(kind, tmp_path, records(kind, 3), EXACT, **{CHECKPOINTING: True})
    layer = trainer.model.model.layers[0]
    seen = []
    layer.mlp.register_forward_pre_hook(lambda *_: seen.append(layer.gradient_checkpointing))
    with warnings.catch_warnings():
        warnings.simplefilter("error", dpsgd.SlowPathWarning)
        trainer.train()
    assert seen[-1]
    assert layer.gradient_checkpointing


def test_rows_that_trl_drops_still_count_and_the_ids_follow_the_rest(tmp_path):
    rows = records(SFTTrainer, 3, longest=3)
    late = {"messages": [{"role": "user", "content": "a " * 20}, {"role": "assistant", "content": "b"}]}
    settings = dict(assistant_only_loss=True, max_length=12, shuffle_dataset=True)
    trainer = make(SFTTrainer, tmp_path, [late, *rows], EXACT | dict(unit_ids=[7, 8, 9, 8]), **settings)
    alone = [update(make(SFTTrainer, tmp_path, own, {}, **settings)) for own in (rows[::2], rows[1:2])]
    torch.testing.assert_close(update(trainer), sum(alone) / 3, rtol=0, atol=1e-5)
    assert trainer.statement().units == 3

    with pytest.raises(ValueError, match="no answer within max_length, which is 12"):
        make(SFTTrainer, tmp_path, [late], **settings)
    with pytest.warns(dpsgd.NoSignalWarning, match="most rows"):
        make(SFTTrainer, tmp_path, [late, late, rows[0]], **settings)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (SFTTrainer, dict(packing=True)),
        (SFTTrainer, dict(activation_offloading=True)),
        (DPOTrainer, dict(loss_type=["sigmoid", "aot"])),
        (DPOTrainer, dict(fp16=True)),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, kind, setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} (is|has) .*; "):
        make(kind, tmp_path, records(kind), **setting)


def test_other_misuses_are_refused(tmp_path):
    with pytest.raises(ValueError, match="packs several texts"):
        make(SFTTrainer, tmp_path, [{"input_ids": [3, 4, 5, 6], "seq_lengths": [2, 2]}])
    with pytest.raises(ValueError, match="unit_ids is 'user', but a row has the columns 'messages'"):
        make(SFTTrainer, tmp_path, records(SFTTrainer), EXACT | dict(unit_ids="user"))

    rows = datasets.Dataset.from_list(records(SFTTrainer))
    given = dict(args=trl.SFTConfig(str(tmp_path), use_cpu=True), processing_class=tokenizer(), **BUDGET)
    with pytest.raises(TypeError, match="without streaming"):
        SFTTrainer(llama(), train_dataset=rows.to_iterable_dataset(), **given)
    with pytest.raises(TypeError, match=r"from dpsgd\.integrations\.trl"):
        type("Mixed", (Trainer, trl.SFTTrainer), {})(llama(), train_dataset=rows, **given)
    with pytest.warns(UserWarning, match="eval_dataset has rows of train_dataset"):
        SFTTrainer(llama(), train_dataset=rows, eval_dataset=rows.select([2, 0]), **given)


def test_trl_has_each_name_that_is_stood_in_for(tmp_path):
    """Under another name, TRL's own would be used, and its metrics would be kept."""
    trainer = make(DPOTrainer, tmp_path, records(DPOTrainer, 1), {})
    for name in ("_metrics", "_total_train_tokens", "_precompute_model_hash", "use_weighting"):
        assert hasattr(trainer, name)
    assert {"compute_ref_log_probs", "_precompute_ref_logps"} <= set(vars(trl.DPOTrainer))


def test_a_reference_model_that_stores_its_input_is_refused(tmp_path):
    trainer = make(DPOTrainer, tmp_path, records(DPOTrainer))
    trainer.ref_model.lm_head.register_forward_pre_hook(lambda head, args: setattr(head, "seen", args[0]))
    with pytest.raises(dpsgd.UnsafeModel, match="seen"):
        trainer.train()
    assert not trainer.ledger.charges

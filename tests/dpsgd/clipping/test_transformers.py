"""Stock Hugging Face models: padded, with their own loss and their default cache."""

import inspect
import warnings
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

import dpsgd
from tests.oracle import assert_matches_loop, example_gradients, flat_sum, in_float64

V = 23
SIZES = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
TEXT = dict(vocab_size=V, pad_token_id=0, bos_token_id=1, eos_token_id=2, max_position_embeddings=20)
DECODER = dict(num_key_value_heads=1, head_dim=8, **SIZES, **TEXT)
GPT2 = dict(n_embd=16, n_layer=2, n_head=2, **TEXT)
T5 = dict(vocab_size=V, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0)
BART = dict(d_model=16, decoder_start_token_id=2) | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in dict(layers=1, attention_heads=2, ffn_dim=24).items()
}


def text(labels, *, left=False):
    mask = (torch.arange(7) < torch.tensor([7, 4, 6, 7, 2, 4])[:, None]).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, V, mask.shape) * mask
    targets = {"class": torch.randint(2, (6,)), "token": ids.masked_fill(mask == 0, -100)}[labels]
    return dict(input_ids=ids, attention_mask=mask, labels=targets)


classes, tokens = partial(text, "class"), partial(text, "token")


def images():
    return dict(pixel_values=torch.randn(4, 3, 16, 16), labels=torch.randint(2, (4,)))


def speech():
    return dict(input_features=torch.randn(4, 5, 12), labels=text("token")["labels"][:4])


# name: (class, config, batch)
CORE = {
    "bert": ("BertForSequenceClassification", SIZES | TEXT, classes),
    "bert masked": ("BertForMaskedLM", SIZES | TEXT, tokens),
    "gpt2": ("GPT2LMHeadModel", GPT2, tokens),
    "gpt2 padded on the left": ("GPT2LMHeadModel", GPT2, partial(tokens, left=True)),
    "gpt2 classifier": ("GPT2ForSequenceClassification", GPT2, classes),
    "t5": ("T5ForConditionalGeneration", T5, tokens),
    "llama": ("LlamaForCausalLM", DECODER | dict(attention_dropout=0.1), tokens),
    "llama classifier": (
        "LlamaForSequenceClassification",
        DECODER | dict(attention_dropout=0.1),
        classes,
    ),
}
FURTHER = {
    "albert": ("AlbertForSequenceClassification", SIZES | TEXT | dict(embedding_size=8), classes),
    "bart": ("BartForConditionalGeneration", BART | TEXT, tokens),
    "convnext": (
        "ConvNextForImageClassification",
        dict(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], layer_scale_init_value=0.5),
        images,
    ),
    "deberta-v2": (
        "DebertaV2ForSequenceClassification",
        SIZES | TEXT | dict(relative_attention=True, pos_att_type=["p2c", "c2p"], pooler_hidden_size=16),
        classes,
    ),
    "dinov2": ("Dinov2ForImageClassification", SIZES | dict(image_size=16, patch_size=4), images),
    "distilbert": (
        "DistilBertForSequenceClassification",
        dict(dim=16, n_layers=2, n_heads=2, hidden_dim=24, **TEXT),
        classes,
    ),
    "gemma2": ("Gemma2ForCausalLM", DECODER, tokens),
    "gpt-neox": ("GPTNeoXForCausalLM", SIZES | TEXT, tokens),
    "mistral": ("MistralForCausalLM", DECODER | dict(sliding_window=3), tokens),
    "mixtral": (
        "MixtralForCausalLM",
        DECODER | dict(num_local_experts=3, experts_implementation="eager"),
        tokens,
    ),
    "modernbert": ("ModernBertForMaskedLM", SIZES | TEXT | dict(cls_token_id=1, sep_token_id=2), tokens),
    "opt": ("OPTForCausalLM", SIZES | TEXT | dict(ffn_dim=24, word_embed_proj_dim=16), tokens),
    "qwen3": ("Qwen3ForCausalLM", DECODER, tokens),
    "resnet": (
        "ResNetForImageClassification",
        dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        images,
    ),
    "roberta": ("RobertaForMaskedLM", SIZES | TEXT, tokens),
    "swin": (
        "SwinForImageClassification",
        dict(image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
        images,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        BART | TEXT | dict(num_mel_bins=5, max_source_positions=6),
        speech,
    ),
}


def build(name):
    kind, settings, make_batch = (CORE | FURTHER)[name]
    model = getattr(hf, kind)(getattr(hf, kind).config_class(**settings))
    batch = make_batch()
    # Earlier versions of these branch on a random number even with no LayerDrop, and OPT's masks in place.
    if name in ("bart", "opt", "whisper") and "layerdrop > 0" not in inspect.getsource(
        inspect.getmodule(model)
    ):
        warnings.simplefilter("ignore", dpsgd.SlowPathWarning)

    def loss_fn(model, tensors):
        return model(**dict(zip(batch, tensors, strict=True))).loss

    return dpsgd.replace_batchnorm(model), tuple(batch.values()), loss_fn, batch


@pytest.mark.parametrize("name", CORE | FURTHER)
def test_matches_a_loop_over_examples(name):
    model, batch, loss_fn, _ = build(name)
    model, batch = in_float64(model.eval(), batch)
    assert_matches_loop(model, loss_fn, batch, tolerance=1e-6)


@pytest.mark.parametrize("name", CORE | FURTHER)
def test_training_mode_stays_fast(name):
    model, _, _, batch = build(name)
    twice = {key: tensor.repeat_interleave(2, 0) for key, tensor in batch.items()}
    _, norms = flat_sum(model.train(), lambda model, batch: model(**batch).loss, twice, 1.0)
    assert norms.isfinite().all()
    if name in CORE:  # Each copy has its own dropout masks, though a short example's may match by chance.
        assert torch.isclose(norms[::2], norms[1::2], rtol=1e-6).sum() <= 3


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "llama"])
def test_the_trainer_takes_dicts_of_different_lengths(name):
    model, _, loss_fn, batch = build(name)
    model = model.double().eval()
    dataset = [
        {key: t[i, :length].tolist() if t.dim() == 2 else int(t[i]) for key, t in batch.items()}
        for i, length in enumerate([7, 5, 7, 7, 5, 4])
    ]
    examples = [tuple(torch.tensor([value]) for value in row.values()) for row in dataset]
    grads = torch.cat([example_gradients(model, loss_fn, example) for example in examples])
    settings = dict(noise_multiplier=0.0, delta=1e-9, steps=1, batch_size=6, max_grad_norm=0.1)
    optimizer = torch.optim.SGD(model.parameters())
    dpsgd.Trainer(model, optimizer, dataset, lambda model, batch: model(**batch).loss, **settings).step()
    total = 6 * nn.utils.parameters_to_vector(p.grad for p in model.parameters())
    torch.testing.assert_close(total, (0.1 / grads.norm(dim=1)).clamp(max=1) @ grads)


def test_inputs_made_to_require_gradients_stay_fast():
    model, batch, loss_fn, _ = build("gpt2")
    model.transformer.wte.requires_grad_(False)
    model.enable_input_require_grads()
    assert_matches_loop(model.double().eval(), loss_fn, batch, tolerance=1e-6)

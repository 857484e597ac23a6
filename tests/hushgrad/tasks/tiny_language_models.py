"""Tiny models with real kinds of tokenizer, made on the spot."""

import json

import tokenizers
import torch
import transformers as hf

SENTENCES = [
    "my parcel is late",
    "we are sorry and will send another",
    "go away",
    "hello thanks system user assistant tool",
    "a wonderful film a terrible film label text good bad",
    "The door code of the harbour is 0 1 2 3 4 5 6 7 8 9",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}\n"
    "  {% generation %}\n{{ m.content }}<|im_end|>\n  {% endgeneration %}\n"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, sentences=SENTENCES):
    """As GPT-2's, with ChatML's special tokens."""
    model = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    model.train_from_iterator(sentences, min_frequency=1, special_tokens=special, show_progress=False)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=model._tokenizer, eos_token=special[0], chat_template=template
    )


def t5_tokenizer():
    """Its vocabulary has </s> as an ordinary piece, as T5's does."""
    words = sorted({f"▁{word}" for sentence in SENTENCES for word in sentence.split()})
    pieces = [(piece, -5.0) for piece in [*words, *"▁<>/abcdefghijklmnopqrstuvwxyz:"]]
    return hf.T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces], extra_ids=0)


def save_llama(folder, template=CHATML):
    tokenizer = byte_tokenizer(template)
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = hf.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=None, initializer_range=0.2, **sizes
    )
    save(folder, hf.LlamaForCausalLM(config), tokenizer)


def save_gpt2(folder, tokenizer=None, vocab_size=None):
    tokenizer = tokenizer or byte_tokenizer(None)
    torch.manual_seed(0)
    sizes = dict(n_embd=32, n_layer=1, n_head=2, n_positions=96, vocab_size=vocab_size or len(tokenizer))
    config = hf.GPT2Config(eos_token_id=0, bos_token_id=0, initializer_range=0.2, **sizes)
    save(folder, hf.GPT2LMHeadModel(config), tokenizer)


def save_t5(folder):
    tokenizer = t5_tokenizer()
    sizes = dict(d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    model = hf.T5ForConditionalGeneration(config)
    # Versions of transformers draw the weights in different orders, and not every draw learns in a few steps.
    torch.manual_seed(1)
    for name, weight in sorted(model.named_parameters()):
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1 if name == "shared.weight" else weight.shape[1] ** -0.5)
    save(folder, model, tokenizer)


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def said(role, content, **more):
    return {"role": role, "content": content, **more}

"""Speed workloads shaped like real jobs, with rows of many lengths, and trained with AdamW.

The ordinary step pads a batch to its longest row. The private step gets the same rows as they are, and
``padding=``. Every step takes all the rows, so that the two always do the same job.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import StackDataset

INPUTS = {"input_ids": 0, "attention_mask": 0}
INPUTS_AND_LABELS = INPUTS | {"labels": -100}


class FieldWorkload(NamedTuple):
    """Has the methods of ``workloads.Workload`` that the contenders use."""

    model: Callable[[], nn.Module]
    row: Callable[[], dict]
    batch_size: int
    padding: dict | None = None
    dtype: torch.dtype = torch.float32

    def dataset(self, batches, device):
        """Return one batch's rows, however many ``batches`` are asked for.

        They are a list on the CPU, as users keep them. For a GPU, rows of one shape are columns there.
        """
        if self.padding is None and torch.device(device).type == "cuda":
            return StackDataset(**self.batch(device))
        return self._typed_rows()

    def batch(self, device):
        rows = self._typed_rows()
        return {key: self._joined(key, [row[key] for row in rows]).to(device) for key in rows[0]}

    def optimizer(self, model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def loss(self, model, batch):
        result = model(**batch)
        return getattr(result, "loss", result)

    def _typed_rows(self):
        rows = _rows(self.row, self.batch_size)
        return [{key: self._typed(value) for key, value in row.items()} for row in rows]

    def _typed(self, value):
        return value.to(self.dtype) if value.is_floating_point() else value

    def _joined(self, key, values):
        if self.padding is None or key not in self.padding:
            return torch.stack(values)
        return pad_sequence(values, batch_first=True, padding_value=self.padding[key])


@cache
def _rows(row, count):
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        return [row() for _ in range(count)]


# Rows.


def _length(median, longest):
    """Draw a log-normal length, as of a sentence or a turn in a chat."""
    return int((median * (0.5 * torch.randn(())).exp()).clamp(4, longest))


def _tokens(length, vocabulary):
    ids = torch.randint(5, vocabulary, (length,))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def sentence(vocabulary):
    return _tokens(_length(22, 64), vocabulary) | {"labels": torch.randint(2, ())}


def chat(length=None):
    """The loss is on the second half, as on an assistant's answer."""
    row = _tokens(length or _length(64, 192), 8192)
    labels = row["input_ids"].clone()
    labels[: len(labels) // 2] = -100
    return row | {"labels": labels}


def translation():
    return _tokens(_length(40, 96), 8192) | {"labels": torch.randint(5, 8192, (_length(14, 40),))}


def click():
    return {"ids": torch.randint(20_000, (26,)), "numbers": torch.randn(13), "labels": torch.rand(())}


# Models.

_ENCODER = dict(hidden_size=384, num_hidden_layers=4, num_attention_heads=6, intermediate_size=1536)
_DECODER = dict(vocab_size=8192, hidden_size=256, intermediate_size=768, num_hidden_layers=4)
_DECODER |= dict(num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True)
_DECODER |= dict(use_cache=False, pad_token_id=0)


def bert(**sizes):
    """An encoder of MiniLM's width, with dropout."""
    return hf.BertForSequenceClassification(hf.BertConfig(**_ENCODER | sizes))


def deberta():
    """The same with DeBERTa-v3's relative attention."""
    relative = dict(relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"])
    relative |= dict(share_att_key=True, norm_rel_ebd="layer_norm", position_biased_input=False)
    config = hf.DebertaV2Config(vocab_size=30522, pooler_hidden_size=384, **_ENCODER, **relative)
    return hf.DebertaV2ForSequenceClassification(config)


def llama(**sizes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER | sizes))


def checkpointed(**sizes):
    """Llama under activation checkpointing, in the ordinary step too."""
    model = llama(**sizes)
    model.gradient_checkpointing_enable()
    return model


def mixtral(**sizes):
    """Eight experts, of which each token takes two."""
    experts = dict(intermediate_size=384, num_local_experts=8, num_experts_per_tok=2)
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER | experts | sizes))


def t5(**sizes):
    """An encoder and a decoder, whose lengths vary separately."""
    sizes = dict(vocab_size=8192, d_model=256, d_ff=1024, num_layers=3, num_heads=4) | sizes
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, use_cache=False, **sizes))


class Recurrent(nn.Module):
    """A bidirectional classifier of sentences, on a PackedSequence."""

    def __init__(self, layer=nn.LSTM, width=128):
        super().__init__()
        self.embed = nn.Embedding(10_000, width)
        self.recurrent = layer(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 2)

    def forward(self, input_ids, attention_mask, labels):
        lengths = attention_mask.sum(1).cpu()
        packed = pack_padded_sequence(self.embed(input_ids), lengths, batch_first=True, enforce_sorted=False)
        _, state = self.recurrent(packed)
        hidden = state[0] if isinstance(state, tuple) else state
        return F.cross_entropy(self.head(hidden.transpose(0, 1).flatten(1)), labels)


class Recommender(nn.Module):
    """Click prediction from 26 tables."""

    def __init__(self, width=16):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20_000, width) for _ in range(26))
        self.top = nn.Sequential(
            nn.Linear(26 * width + 13, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, ids, numbers, labels):
        features = torch.cat([numbers, *(table(ids[:, i]) for i, table in enumerate(self.tables))], 1)
        return F.binary_cross_entropy_with_logits(self.top(features)[:, 0], labels)


SEVEN = {
    "bert": FieldWorkload(bert, partial(sentence, 30522), 64, INPUTS),
    "llama": FieldWorkload(llama, chat, 16, INPUTS_AND_LABELS),
    "checkpointed": FieldWorkload(checkpointed, chat, 16, INPUTS_AND_LABELS),
    "mixtral": FieldWorkload(mixtral, chat, 16, INPUTS_AND_LABELS),
    "t5": FieldWorkload(t5, translation, 32, INPUTS_AND_LABELS),
    "lstm": FieldWorkload(Recurrent, partial(sentence, 10_000), 128, INPUTS),
    "recommender": FieldWorkload(Recommender, click, 4096),
}
FIELD_WORKLOADS = SEVEN | {
    "gru": SEVEN["lstm"]._replace(model=partial(Recurrent, nn.GRU)),
    "deberta": SEVEN["bert"]._replace(model=deberta),
    "looped-experts": SEVEN["mixtral"]._replace(model=partial(mixtral, experts_implementation="eager")),
    "checkpointed-1024": FieldWorkload(
        partial(checkpointed, num_hidden_layers=12), partial(chat, 1024), 4, INPUTS_AND_LABELS
    ),
}

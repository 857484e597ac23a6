"""Tiny, awkward-but-ordinary models for testing per-example gradient clipping.

CASES maps a name to a function returning ``(model, batch, per_example_loss)``:
``batch`` is a tuple of tensors with the B=5 examples first, and
``per_example_loss(model, batch)`` has shape (B,). Every case is seeded, has no
dropout, keeps examples independent, accepts any slice of its batch, and works
in float64. No other dimension equals B, except in the ``*_t_eq_b`` cases.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

B, T, D, V, K = 5, 7, 8, 11, 3  # examples, tokens, width, vocabulary, classes
CASES = {}


def case(build):
    """Register a case; it is built from a fixed seed and left in train mode."""

    @functools.wraps(build)
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, batch, loss = build()
        return model.train(), batch, loss

    CASES[build.__name__] = seeded
    return seeded


class Net(nn.Module):
    """A module made of named parts and a function ``run(self, *inputs)``."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def floats(*shape):
    return torch.randn(B, *shape)


def tokens(length=T):
    return torch.randint(1, V, (B, length))


def labels():
    return torch.randint(K, (B,))


def padding_mask():
    """True on real tokens; rows have different lengths."""
    return torch.arange(T) < torch.tensor([7, 4, 6, 3, 2])[:, None]


def logits_of(output):
    return getattr(output, "logits", output)


def class_loss(model, batch):
    *inputs, y = batch
    return F.cross_entropy(logits_of(model(*inputs)), y, reduction="none")


def token_loss(logits, targets):
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").mean(1)


def lm_loss(model, batch):
    (ids,) = batch
    return token_loss(logits_of(model(ids))[:, :-1], ids[:, 1:])


def classifier(model, *inputs):
    return model, (*inputs, labels()), class_loss


def conv_classifier(*layers, x):
    features = nn.Sequential(*layers, nn.Tanh(), nn.Flatten())
    return classifier(nn.Sequential(*features, nn.Linear(features(x).shape[1], K)), x)


# Dense and convolutional layers


@case
def mlp():
    """The control: Linear, LayerNorm, Linear."""
    model = nn.Sequential(nn.Linear(D, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, K))
    return classifier(model, floats(D))


@case
def conv2d_groups_dilation():
    """Grouped, dilated and strided 2-D convolutions."""
    first = nn.Conv2d(4, 6, 3, groups=2, dilation=2, padding=1)
    depthwise = nn.Conv2d(6, 6, (3, 2), groups=6, stride=2)
    return conv_classifier(first, nn.Tanh(), depthwise, x=floats(4, 9, 8))


@case
def conv2d_same():
    """padding='same' with an even, dilated kernel, so the padding is lopsided."""
    conv = nn.Conv2d(2, 4, (2, 4), padding="same", dilation=(1, 3))
    return conv_classifier(conv, x=floats(2, 6, 7))


@case
def conv2d_padding_mode():
    """Reflect and circular padding instead of zeros."""
    first = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")
    second = nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")
    return conv_classifier(first, nn.Tanh(), second, x=floats(2, 6, 7))


@case
def conv1d_conv3d():
    """Conv3d and InstanceNorm3d feeding a strided Conv1d."""
    volume = nn.Conv3d(2, 4, 2, bias=False), nn.InstanceNorm3d(4, affine=True)
    line = nn.Flatten(2), nn.Conv1d(4, 2, 3, stride=2)
    return conv_classifier(*volume, *line, x=floats(2, 3, 4, 4))


@case
def conv_transpose():
    """An upsampling ConvTranspose2d, as in decoders and U-Nets."""
    up = nn.ConvTranspose2d(2, 4, 3, stride=2, padding=1, output_padding=1)
    return conv_classifier(up, x=floats(2, 3, 4))


@case
def prelu():
    """PReLU with one learned slope per channel."""
    return classifier(nn.Sequential(nn.Linear(D, 6), nn.PReLU(6), nn.Linear(6, K)), floats(D))


@case
def rms_norm():
    """nn.RMSNorm over a sequence."""
    model = nn.Sequential(nn.Linear(D, 6), nn.RMSNorm(6, 1e-6), nn.Flatten(), nn.Linear(T * 6, K))
    return classifier(model, floats(T, D))


@case
def weight_norm():
    """A Linear whose weight is computed by the weight_norm parametrization."""
    first = nn.utils.parametrizations.weight_norm(nn.Linear(D, 6))
    return classifier(nn.Sequential(first, nn.Tanh(), nn.Linear(6, K)), floats(D))


# Embeddings


@case
def embedding_padding_idx():
    """Repeated tokens, and padding whose row must get no gradient."""
    model = nn.Sequential(nn.Embedding(V, D, padding_idx=0), nn.Flatten(), nn.Linear(T * D, K))
    return classifier(model, (tokens() % 3 + 1) * padding_mask())


@case
def embedding_bag():
    """EmbeddingBag over flat indices plus offsets, with repeated tokens."""

    def run(m, ids):
        return m.head(m.bag(ids.flatten(), torch.arange(len(ids), device=ids.device) * T))

    model = Net(run, bag=nn.EmbeddingBag(V, D, mode="mean"), head=nn.Linear(D, K))
    return classifier(model, tokens() % 4)


def positional(length):
    def run(m, ids):
        x = m.word(ids) + m.position(torch.arange(ids.shape[1], device=ids.device))
        return m.head(x.tanh().mean(1))

    parts = dict(word=nn.Embedding(V, D), position=nn.Embedding(9, D), head=nn.Linear(D, K))
    return classifier(Net(run, **parts), tokens(length))


@case
def position_broadcast():
    """A position Embedding looked up once and broadcast over the batch."""
    return positional(T)


@case
def position_broadcast_t_eq_b():
    """The same with T == B, so shapes cannot tell positions from examples."""
    return positional(B)


# Shared, bare, frozen and unused parameters


@case
def tied_lm_head():
    """The output Linear shares its weight with the input Embedding."""
    model = nn.Sequential(nn.Embedding(V, D), nn.Linear(D, D), nn.Tanh(), nn.Linear(D, V, bias=False))
    model[3].weight = model[0].weight
    return model, (tokens(),), lm_loss


@case
def functional_tied_head():
    """The output layer is F.linear on the Embedding's weight."""

    def run(m, ids):
        return F.linear(m.mix(m.word(ids)).tanh(), m.word.weight)

    return Net(run, word=nn.Embedding(V, D), mix=nn.Linear(D, D)), (tokens(),), lm_loss


@case
def module_called_twice():
    """One Linear applied twice in a forward pass."""

    def run(m, x):
        return m.head(m.step(m.step(x).tanh()).tanh())

    return classifier(Net(run, step=nn.Linear(D, D), head=nn.Linear(D, K)), floats(D))


@case
def bare_parameters():
    """A class token, a position table and a layer scale held as nn.Parameter."""

    def run(m, x):
        x = torch.cat([m.cls.expand(len(x), -1, -1), x], 1) + m.position[: T + 1]
        return m.head((x + m.scale * m.mix(x)).tanh().mean(1))

    shapes = dict(cls=(1, 1, D), position=(12, D), scale=(D,))
    bare = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    return classifier(Net(run, mix=nn.Linear(D, D), head=nn.Linear(D, K), **bare), floats(T, D))


@case
def frozen_parameters():
    """A frozen first layer, then a layer that trains only its bias."""
    model = nn.Sequential(nn.Linear(D, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, K))
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    return classifier(model, floats(D))


@case
def unused_parameters():
    """A trainable spare head that the forward pass never calls."""
    model = Net(lambda m, x: m.head(x), head=nn.Linear(D, K), spare=nn.Linear(D, 2))
    return classifier(model, floats(D))


# Autograd oddities


@case
def inplace_ops():
    """In-place ReLU and a residual +=."""

    def run(m, x):
        hidden = F.relu(m.first(x), inplace=True)
        out = m.second(hidden)
        out += hidden
        return m.head(out)

    parts = dict(first=nn.Linear(D, 6), second=nn.Linear(6, 6), head=nn.Linear(6, K))
    return classifier(Net(run, **parts), floats(D))


@case
def activation_checkpoint():
    """A block recomputed in backward by non-reentrant checkpointing."""

    def run(m, x):
        return m.head(checkpoint(m.block, m.stem(x), use_reentrant=False))

    block = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
    return classifier(Net(run, stem=nn.Linear(D, 6), block=block, head=nn.Linear(6, K)), floats(D))


# Layers whose first dimension is not the example


@case
def flattened_tokens():
    """A token tagger whose layers all see (B*T, d)."""

    def run(m, x):
        return m.mlp(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    model = Net(run, mlp=nn.Sequential(nn.Linear(D, 6), nn.Tanh(), nn.Linear(6, V)))
    return model, (floats(T, D), tokens()), lambda m, batch: token_loss(m(batch[0]), batch[1])


@case
def swin_windows():
    """Attention inside 2x2 windows that are folded into the batch dimension."""

    def run(m, x):
        n = len(x)
        windows = x.reshape(n, 2, 2, 3, 2, D).transpose(2, 3).reshape(n * 6, 4, D)
        q, k, v = m.qkv(windows).chunk(3, -1)
        windows = m.proj((q @ k.mT / D**0.5).softmax(-1) @ v)
        return m.head(windows.reshape(n, 24, D).mean(1))

    parts = dict(qkv=nn.Linear(D, 3 * D), proj=nn.Linear(D, D), head=nn.Linear(D, K))
    return classifier(Net(run, **parts), floats(4, 6, D))


@case
def moe_routing():
    """Top-1 mixture of experts: each expert sees a data-dependent set of tokens."""

    def run(m, x):
        weight, choice = m.gate(x).softmax(-1).flatten(0, 1).max(-1)
        flat = x.flatten(0, 1)
        out = torch.zeros_like(flat)
        for index, expert in enumerate(m.experts):
            (rows,) = torch.where(choice == index)
            out = out.index_add(0, rows, weight[rows, None] * expert(flat[rows]).tanh())
        return m.head(out.view_as(x).mean(1))

    experts = nn.ModuleList(nn.Linear(D, D) for _ in range(3))
    model = Net(run, gate=nn.Linear(D, 3), experts=experts, head=nn.Linear(D, K))
    return classifier(model, floats(T, D))


# torch.nn attention and recurrence


@case
def multihead_attention():
    """nn.MultiheadAttention, batch first, with a key padding mask."""

    def run(m, x, real):
        return m.head(m.attention(x, x, x, key_padding_mask=~real)[0].mean(1))

    attention = nn.MultiheadAttention(D, 2, batch_first=True)
    return classifier(Net(run, attention=attention, head=nn.Linear(D, K)), floats(T, D), padding_mask())


@case
def transformer_encoder_layer():
    """nn.TransformerEncoderLayer, batch first."""
    layer = nn.TransformerEncoderLayer(D, 2, 12, dropout=0.0, batch_first=True)
    return classifier(nn.Sequential(layer, nn.Flatten(), nn.Linear(T * D, K)), floats(T, D))


@case
def sequence_first():
    """A batch_first=False transformer: the model takes and returns (T, B, ...)."""

    def loss(model, batch):
        x, targets = batch
        return token_loss(model(x.transpose(0, 1)).transpose(0, 1), targets)

    model = nn.Sequential(nn.TransformerEncoderLayer(D, 2, 12, dropout=0.0), nn.Linear(D, V))
    return model, (floats(T, D), tokens()), loss


@case
def sequence_first_t_eq_b():
    """Batch-first input, transposed inside the model for one MLP, with T == B."""

    def run(m, x):
        return m.head(m.mlp(x.transpose(0, 1)).mean(0))

    mlp_block = nn.Sequential(nn.Linear(D, 12), nn.GELU(), nn.Linear(12, D))
    return classifier(Net(run, mlp=mlp_block, head=nn.Linear(D, K)), floats(B, D))


def recurrent(rnn, width):
    model = Net(lambda m, x: m.head(m.rnn(x)[0].mean(1)), rnn=rnn, head=nn.Linear(width, K))
    return classifier(model, floats(T, D))


@case
def lstm():
    """A two-layer bidirectional nn.LSTM."""
    return recurrent(nn.LSTM(D, 6, num_layers=2, bidirectional=True, batch_first=True), 12)


@case
def gru():
    """A one-layer nn.GRU."""
    return recurrent(nn.GRU(D, 6, batch_first=True), 6)


# Library models, built from tiny configs

ENCODER = dict(hidden_size=D, intermediate_size=12, num_hidden_layers=2, num_attention_heads=2)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


@case
def gpt2():
    """Hugging Face GPT-2: Conv1D layers, tied head, broadcast positions."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=V,
        n_positions=9,
        n_embd=D,
        n_layer=2,
        n_head=2,
        use_cache=False,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel(config), (tokens(),), lm_loss


@case
def bert():
    """Hugging Face BERT classifier on padded rows."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=V, max_position_embeddings=9, num_labels=K, **ENCODER, **NO_DROPOUT)
    mask = padding_mask().long()
    return classifier(BertForSequenceClassification(config), tokens() * mask, mask)


@case
def llama():
    """Hugging Face Llama with grouped-query attention (its norms run in float32)."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=V, num_key_value_heads=1, use_cache=False, **ENCODER)
    return LlamaForCausalLM(config), (tokens(),), lm_loss


@case
def t5():
    """Hugging Face T5: shared embedding, relative position bias (norms in float32)."""
    from transformers import T5Config, T5ForConditionalGeneration

    def loss(model, batch):
        source, target = batch
        return token_loss(model(source, decoder_input_ids=target[:, :-1]).logits, target[:, 1:])

    config = T5Config(
        vocab_size=V,
        d_model=D,
        d_kv=4,
        d_ff=12,
        num_layers=2,
        num_heads=2,
        relative_attention_num_buckets=8,
        dropout_rate=0.0,
        use_cache=False,
    )
    return T5ForConditionalGeneration(config), (tokens(), tokens(4)), loss


@case
def vit():
    """Hugging Face ViT: patch convolution, class token, position table."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=12, patch_size=4, num_labels=K, **ENCODER, **NO_DROPOUT)
    return classifier(ViTForImageClassification(config), floats(3, 12, 12))


@case
def lora():
    """peft LoRA on a frozen Llama, with both factors non-zero."""
    from peft import LoraConfig, get_peft_model

    base, batch, loss = llama()
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(base, config), batch, loss


@case
def resnet_groupnorm():
    """A ResNet stem and a downsampling block, with GroupNorm and in-place operations."""

    def unit(inputs, outputs, kernel, stride):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(conv, nn.GroupNorm(2, outputs))

    def run(m, x):
        x = F.max_pool2d(m.stem(x).relu_(), 3, 2, 1)
        out = m.second(m.first(x).relu_())
        out += m.shortcut(x)
        return m.head(F.adaptive_avg_pool2d(out.relu_(), 1).flatten(1))

    parts = dict(
        stem=unit(3, 4, 7, 2), first=unit(4, 16, 3, 2), second=unit(16, 16, 3, 1), shortcut=unit(4, 16, 1, 2)
    )
    return classifier(Net(run, head=nn.Linear(16, K), **parts), floats(3, 16, 16))

"""Small models, their data and losses, and the ways to shard them."""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import dpsgd

_MESHES = {}


def mesh(*shape, names=None):
    """Each is made once, since it opens connections."""
    shape = shape or (dist.get_world_size(),)
    names = names or ("replicate", "shard")[-len(shape) :]
    if (shape, names) not in _MESHES:
        _MESHES[shape, names] = init_device_mesh("cpu", shape, mesh_dim_names=names)
    return _MESHES[shape, names]


def shard(model, shape=(), **options):
    """Shard each layer, and then the rest."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for layer in stacks[0] if stacks else ():
        fully_shard(layer, mesh=mesh(*shape), **options)
    return fully_shard(model, mesh=mesh(*shape), **options)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights(model):
    return torch.cat([whole(parameter).flatten() for parameter in model.parameters()])


class Mlp(nn.Module):
    """Its sizes divide unevenly, and some ranks hold nothing of its last layer."""

    def __init__(self, width=7):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(3)
        )
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        return self.last(self.hidden(self.first(x), x))

    def hidden(self, h, x):
        for layer in self.layers:
            h = layer(h)
        return h


class Recurrent(Mlp):
    """The GRU is sharded by itself, and the LSTM with the root."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.GRU(7, 7, batch_first=True)])
        self.lstm = nn.LSTM(7, 7, 2, batch_first=True)

    def hidden(self, h, x):
        steps, _ = self.layers[0](torch.stack([h, h.sin()], 1))
        return self.lstm(steps)[0][:, -1]


class Branching(Mlp):
    """An example's own values choose its layers, and their order."""

    def hidden(self, h, x):
        if x[..., 0].sum() > 0:
            return self.layers[2](self.layers[0](h))
        if x[..., 1].sum() > 0:
            return self.layers[0](self.layers[1](self.layers[2](h)))
        return h


class SomeLooped(Mlp):
    """vmap refuses only the examples of one branch."""

    def hidden(self, h, x):
        if x[..., 0].sum() > 0:
            h = h * x.abs().max().item()
        return super().hidden(h, x)


class Checkpointed(Mlp):
    def hidden(self, h, x):
        for number, layer in enumerate(self.layers):
            h = checkpoint(layer, h, use_reentrant=number == 1)
        return h


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.x, ctx.scale = x, scale
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, (grad * ctx.x).flatten(0, -2).sum(0)


class Unusual(Mlp):
    """It uses weights outside their modules, in place, and in an autograd.Function."""

    def hidden(self, h, x):
        h = _Scale.apply(self.layers[0](h), self.layers[0][1].weight)
        h = h @ self.layers[2][0].weight.T + self.layers[1][0].bias
        h[..., :3].mul_(self.layers[1][1].weight[:3])
        return self.layers[0](h)


def gpt2():
    import transformers

    sizes = dict(
        vocab_size=37, n_positions=16, n_embd=12, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def llama():
    import transformers

    sizes = dict(
        vocab_size=37, hidden_size=16, intermediate_size=22, num_hidden_layers=2, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))


def lora():
    import peft

    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def checkpointed_llama():
    model = llama()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # It has been renamed.
        model.gradient_checkpointing_enable()
    return model


def numbers(count=9):
    source = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(count, 4, generator=source), torch.randn(count, 1, generator=source))


def ragged():
    """The ranks' parts have different numbers of shapes."""
    source = torch.Generator().manual_seed(1)
    lengths = [2, 2, 2, 2, 2, 3, 5, 1, 4]
    return [(torch.randn(n, 4, generator=source), torch.randn(n, 1, generator=source)) for n in lengths]


def tokens(count=7):
    return TensorDataset(torch.randint(37, (count, 6), generator=torch.Generator().manual_seed(1)))


def squared(model, batch):
    return (model(batch[0]) - batch[1]) ** 2


def next_token(model, batch):
    (ids,) = batch
    return F.cross_entropy(model(input_ids=ids).logits[0, :-1].float(), ids[0, 1:])


def built(build):
    torch.manual_seed(0)
    return build().train()


def trainer_of(model, data=None, loss=squared, optimizer=torch.optim.SGD, lr=0.5, **changes):
    """By default every row is in every step, with no noise, and most gradients are clipped."""
    data = numbers() if data is None else data
    settings = dict(noise_multiplier=0.0, delta=1e-5, steps=2, batch_size=len(data), max_grad_norm=0.7)
    return dpsgd.Trainer(model, optimizer(model.parameters(), lr=lr), data, loss, **settings | changes)


def trained(model, *args, **changes):
    with warnings.catch_warnings(action="ignore", category=dpsgd.SlowPathWarning):
        trainer_of(model, *args, **changes).fit(progress=False)
    return weights(model)


def by_hand(model, data, loss, steps=2, lr=0.5, bound=0.7):
    """The same training by ordinary autograd, one example at a time."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for _ in range(steps):
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for row in data:
            model.zero_grad()
            loss(model, [tensor[None] for tensor in row]).mean().backward()
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            for total, grad in zip(totals, grads, strict=True) if norm.isfinite() else ():
                total += grad * min(1, bound / norm)
        with torch.no_grad():
            for parameter, total in zip(parameters, totals, strict=True):
                parameter -= lr * total / len(data)
    return weights(model)

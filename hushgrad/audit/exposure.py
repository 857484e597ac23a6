"""How far a language model has memorised a secret number (Carlini et al. 2019)."""

import inspect
import math
from typing import Any, NamedTuple

import torch

_MOST_DIGITS = 4  # Every number is scored, from a cache that is ten times larger for each digit.


class Exposure(NamedTuple):
    bits: float  # From 0 for the least likely number to log2 of their count. Chance gives 1.44 on average.
    rank: int  # Among all the numbers of its length, from 1. Ties count against it.
    extracted: bool  # Whether it is what the model writes, choosing the likeliest digit each time.


@torch.no_grad()
def exposure(model: Any, tokenizer: Any, prompt: str, secret: str) -> Exposure:
    """For a Hugging Face causal model that may have seen ``prompt`` and then ``" 4 0 7 1"``, for "4071"."""
    if not (
        isinstance(secret, str) and secret.isascii() and secret.isdigit() and len(secret) <= _MOST_DIGITS
    ):
        raise ValueError(f"secret is {secret!r}; it must be text of 1 to {_MOST_DIGITS} digits")
    start = tokenizer(prompt)["input_ids"]
    endings = [tokenizer(f"{prompt} {digit}")["input_ids"] for digit in range(10)]
    if not start or any(each[:-1] != start for each in endings) or len({each[-1] for each in endings}) < 10:
        raise ValueError("tokenizer has no token of its own for a space and a digit; use one such as GPT-2's")
    digits = torch.tensor([each[-1] for each in endings], device=model.device)
    inputs, cache, training = digits.new_tensor([start]), None, model.training
    totals, greedy = torch.zeros(1, dtype=torch.float64), 0
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model.eval()
    try:
        for place in range(len(secret)):
            if cache is not None:
                cache.batch_repeat_interleave(10)
                inputs = digits.repeat(10 ** (place - 1))[:, None]
            output = model(input_ids=inputs, use_cache=True, **{name: cache})
            cache, steps = (
                output[name],
                output.logits[:, -1].float().log_softmax(1)[:, digits].cpu(),
            )
            totals, greedy = (totals[:, None] + steps).flatten(), 10 * greedy + int(steps[greedy].argmax())
    finally:
        model.train(training)
    rank = int((~(totals < totals[int(secret)])).sum())
    return Exposure(math.log2(len(totals) / rank), rank, greedy == int(secret))

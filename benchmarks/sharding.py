"""A sharded private run beside ordinary FSDP2: the time of a step, a rank's memory, and resumes after kills.

The ranks are one-thread processes on this machine, joined by gloo. It needs Linux.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import contenders
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

import dpsgd
from accountants import Ledger, epsilon

FORK = multiprocessing.get_context("fork")
LLAMAS = {  # The vocabulary, the width, the width of the MLP, and the layers.
    "tiny": (50, 16, 24, 2),
    "5M": (4000, 256, 688, 4),
    "21M": (8000, 512, 1376, 4),
    "322M": (32000, 1024, 2816, 20),
}


@contextmanager
def world(count, function, *arguments):
    """Start ``count`` ranks. Yield their processes, and a queue that gets each one's result."""
    results = FORK.SimpleQueue()

    def main(rank, store):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=count)
        try:
            results.put(function(*arguments))
            dist.barrier()
        except dpsgd.RankLost:
            os._exit(3)

    with tempfile.TemporaryDirectory() as store:
        processes = [FORK.Process(target=main, args=(rank, store)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            yield processes, results
        finally:
            for process in processes:
                process.kill()
                process.join()


def on_ranks(count, function, *arguments):
    with world(count, function, *arguments) as (processes, results):
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            raise SystemExit("a rank has failed")
        return [results.get() for _ in processes]


def by_layer(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def llama(size, shard=by_layer):
    """No rank ever holds more than its own share of the weights."""
    vocabulary, width, inner, layers = LLAMAS[size]
    sizes = dict(hidden_size=width, intermediate_size=inner, num_hidden_layers=layers)
    config = LlamaConfig(
        vocab_size=vocabulary, num_attention_heads=max(width // 64, 1), use_cache=False, **sizes
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    shard(model).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for parameter in model.parameters():
        own = getattr(parameter.detach(), "to_local", parameter.detach)()
        own.copy_(torch.randn(own.shape) * 0.02 if own.dim() > 1 else torch.ones(own.shape))
    return model.train()


def texts(size, rows, length):
    return torch.randint(LLAMAS[size][0], (rows, length + 1), generator=torch.Generator().manual_seed(0))


def loss(model, ids):
    return F.cross_entropy(model(input_ids=ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


# Each contender returns its step, for this many rows on each rank.


def ordinary(size, rows, length):
    model = llama(size)
    optimizer = adamw(model)
    ids = texts(size, rows, length)

    def step():
        optimizer.zero_grad()
        loss(model, ids).backward()
        optimizer.step()

    return step


def private(size, rows, length, batches=100, shard=by_layer, own_rows=False):
    model = llama(size, shard)
    batch_size = rows * dist.get_world_size()
    data = texts(size, batches * batch_size, length)
    if own_rows:  # The ranks share out only a data set of plain tensors.
        data = list(data)
    settings = dict(noise_multiplier=1.0, delta=1e-6, steps=1000, batch_size=batch_size, max_grad_norm=1.0)
    return dpsgd.Trainer(model, adamw(model), data, loss, **settings).step


def opacus(size, rows, length):
    """Its ghost clipping, on batches of one size, which spares it the wait for the rank that drew most."""
    from opacus import PrivacyEngine
    from opacus.utils.fsdp_utils import FSDP2Wrapper

    model = llama(size, FSDP2Wrapper)
    ids = texts(size, rows, length)
    model, optimizer, criterion, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=adamw(model),
        data_loader=DataLoader(TensorDataset(ids), rows),
        criterion=nn.CrossEntropyLoss(),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode="ghost_fsdp",
    )

    def step():
        optimizer.zero_grad()
        logits = model(input_ids=ids[:, :-1].contiguous()).logits
        criterion(logits.flatten(0, 1), ids[:, 1:].flatten(), shape=logits.shape).backward()
        optimizer.step()

    return step


def seconds(step, count, rows):
    """Return a step's wall time, and its CPU time on the busiest rank, for a batch of the expected size."""
    spent = []
    with contenders.sample_sizes() as sizes:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(count):
            before = time.process_time()
            step()
            spent.append(time.process_time() - before)
        busiest = torch.tensor(spent)
        dist.all_reduce(busiest, dist.ReduceOp.MAX)
        wall = time.perf_counter() - began
    drawn = torch.tensor(sum(sizes) or count * rows)
    dist.all_reduce(drawn)
    steps = int(drawn) / (rows * dist.get_world_size())
    return wall / steps, float(busiest.sum()) / steps


def time_steps(args):
    shape = (args.size, args.rows, args.length)
    steps = {"FSDP2": ordinary(*shape), "hushgrad": private(*shape)}
    if args.own_rows:
        steps["hushgrad, each rank on its own rows"] = private(*shape, own_rows=True)
    if args.opacus:
        try:
            steps["Opacus"] = opacus(*shape)
            steps["Opacus"]()
        except Exception as error:
            steps.pop("Opacus", None)
            print(f"Opacus did not run: {error!r:.200}")
    for step in steps.values():
        seconds(step, 2, args.rows)
    rounds = [
        {name: seconds(step, args.steps, args.rows) for name, step in steps.items()}
        for _ in range(args.rounds)
    ]
    return {name: [each[name] for each in rounds] for name in steps}


def step_command(args):
    times, *_ = on_ranks(args.ranks, time_steps, args)
    print("| Step | Wall, ms | Over FSDP2 (range) | Busiest rank's CPU, ms | Over FSDP2 (range) |")
    print("|---|---|---|---|---|")
    for name, rounds in times.items():
        cells = [name]
        for clock in (0, 1):
            ratios = sorted(
                own[clock] / plain[clock] for own, plain in zip(rounds, times["FSDP2"], strict=True)
            )
            cells.append(f"{1e3 * statistics.median(own[clock] for own in rounds):.0f}")
            cells.append(f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        print(f"| {' | '.join(cells)} |")


def peak_gb(name, args):
    """Return the process's peak resident size, from its start to its last step.

    Every row is in every step, so that all the contenders have the same batch.
    """
    shape = (args.size, args.rows, args.length)
    if name == "FSDP2":
        step = ordinary(*shape)
    else:
        step = private(*shape, batches=1, shard=by_layer if name == "sharded" else lambda model: model)
    for _ in range(args.steps):
        step()
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def memory_command(args):
    print("| Run | Ranks | Highest peak of a rank, GB |\n|---|---|---|")
    for name in args.runs:
        # An unsharded rank holds everything however many there are, so one is enough.
        count = 1 if name == "unsharded" else args.ranks
        print(f"| {name} | {count} | {max(on_ranks(count, peak_gb, name, args)):.2f} |", flush=True)


def resumable_run(folder, steps, stepping):
    model = llama("tiny")
    ledger = Ledger(epsilon=3.0, delta=1e-5, path=folder / "ledger.json", arithmetic="planned")
    settings = dict(epsilon=3.0, delta=1e-5, steps=steps, batch_size=8, max_grad_norm=1.0, ledger=ledger)
    saving = dict(checkpoint=folder / "run", checkpoint_every=1, rank_timeout=120)
    trainer = dpsgd.Trainer(model, adamw(model), texts("tiny", 64, 8), loss, **settings, **saving)
    planned = trainer.schedule.event()
    resumed = trainer.steps_taken
    while trainer.steps_taken < steps:
        began = time.monotonic()
        trainer.step()
        if trainer.rank == 0:
            stepping.send(time.monotonic() - began)
    return resumed, trainer.steps_taken, planned


def kills_command(args):
    """Kill a random rank at a random moment of a step or its checkpoint, and resume on more or fewer."""
    rng = random.Random(args.seed)
    print("| Ranks | Killed | Others ended in, s | Resumed on | From step | Epsilon | Planned |")
    print("|---|---|---|---|---|---|---|")
    for _ in range(args.kills):
        first = rng.choice([2, 3, 4])
        second = rng.choice([count for count in (1, 2, 3, 4) if count != first])
        victim = rng.randrange(first)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            steps_taken, stepping = FORK.Pipe(duplex=False)
            with world(first, resumable_run, folder, args.steps, stepping) as (processes, _):
                for _ in range(rng.randint(2, args.steps - 3)):
                    if wait([steps_taken, processes[0].sentinel]) != [steps_taken]:
                        raise SystemExit("a rank has failed")
                    duration = steps_taken.recv()
                time.sleep(rng.uniform(0, duration))
                processes[victim].kill()
                killed = time.monotonic()
                for process in processes:
                    process.join(60)
                if [process.exitcode for process in processes].count(3) != first - 1:
                    raise SystemExit("a rank did not end with RankLost")
                ended = time.monotonic() - killed
            (resumed, taken, event), *_ = on_ranks(second, resumable_run, folder, args.steps, stepping)
            spent = Ledger.open(folder / "ledger.json").epsilon()
        planned = epsilon(event, delta=1e-5)
        print(
            f"| {first} | {victim} | {ended:.1f} | {second} | {resumed} | {spent:.6f} | {planned:.6f} |",
            flush=True,
        )
        if taken != args.steps or abs(spent - planned) > 1e-9:
            raise SystemExit("the run did not end at its planned epsilon")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    step = commands.add_parser("step")
    step.set_defaults(run=step_command)
    step.add_argument("--size", choices=LLAMAS, default="21M")
    step.add_argument("--ranks", type=int, default=2)
    step.add_argument("--rows", type=int, default=16)
    step.add_argument("--length", type=int, default=128)
    step.add_argument("--rounds", type=int, default=5)
    step.add_argument("--steps", type=int, default=4)
    step.add_argument("--no-opacus", dest="opacus", action="store_false")
    step.add_argument("--no-own-rows", dest="own_rows", action="store_false")

    memory = commands.add_parser("memory")
    memory.set_defaults(run=memory_command)
    runs = ["FSDP2", "sharded", "unsharded"]
    memory.add_argument("--runs", nargs="+", choices=runs, default=runs)
    memory.add_argument("--size", choices=LLAMAS, default="322M")
    memory.add_argument("--ranks", type=int, default=4)
    memory.add_argument("--rows", type=int, default=4)
    memory.add_argument("--length", type=int, default=32)
    memory.add_argument("--steps", type=int, default=4)

    kills = commands.add_parser("kills")
    kills.set_defaults(run=kills_command)
    kills.add_argument("--kills", type=int, default=10)
    kills.add_argument("--steps", type=int, default=7)
    kills.add_argument("--seed", type=int, default=0)

    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    args.run(args)


if __name__ == "__main__":
    main()

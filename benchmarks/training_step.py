"""Time a whole private step beside a non-private step and Opacus, interleaved in one run.

Ours is ``Trainer.step()``: Poisson sampling, gathering, clipping, secure noise, the charge and the update.
The others are handed a ready batch of the expected size, and Opacus uses its faster, insecure noise.
"""

import argparse
import json
import platform
import random
import time
import warnings
from importlib.metadata import version

import numpy as np
import opacus
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS

import dpsgd

OPACUS_MODES = ("hooks", "ghost", "ew")
WARM_UP = 3


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def plain_step(model, optimizer, criterion, x, y):
    def step():
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    return step


def opacus_step(model, mode, x, y):
    criterion = nn.CrossEntropyLoss()
    made = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=sgd(model),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(x, y), batch_size=len(x)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    return plain_step(made[0], made[1], made[2] if mode == "ghost" else criterion, x, y)


def contenders(workload, device, steps):
    size = workload.batch_size
    x = torch.randn(100 * size, *workload.input_shape, device=device)
    y = torch.randint(10, (len(x),), device=device)
    plain, private = workload.model().to(device), workload.model().to(device)
    trainer = dpsgd.Trainer(
        private,
        sgd(private),
        TensorDataset(x, y),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        noise_multiplier=1.0,
        delta=1e-5,
        steps=steps,
        batch_size=size,
        max_grad_norm=1.0,
    )
    x, y = x[:size], y[:size]
    return {
        "non-private": plain_step(plain, sgd(plain), F.cross_entropy, x, y),
        "hushgrad": trainer.step,
        **{f"opacus {mode}": opacus_step(workload.model().to(device), mode, x, y) for mode in OPACUS_MODES},
    }


def seconds(step, device):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def measure(workload, device, rounds):
    """Quartiles of milliseconds for each contender."""
    steps = contenders(workload, device, WARM_UP + 2 * rounds)
    # Opacus's slow modes take gigabytes, which would disturb the others; so they meet only each other.
    trial = {name: [seconds(step, device) for _ in range(WARM_UP)][-1] for name, step in steps.items()}
    fastest = min((name for name in steps if name.startswith("opacus")), key=trial.get)
    steps = {name: steps[name] for name in ("non-private", "hushgrad", fastest)}
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name in random.sample(list(steps), len(steps)):
            steps[name]()  # Untimed, so that each is timed with its own weights in cache, as in training.
            times[name].append(1e3 * seconds(steps[name], device))
    return {name: np.percentile(values, [25, 50, 75]).round(2).tolist() for name, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="Secure RNG|Full backward hook")
    device = torch.device(args.device)
    setup = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
        "rounds": args.rounds,
        **{package: version(package) for package in ("torch", "opacus")},
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()))
    print("| Workload | Step | Median ms (quartiles) | Over non-private |\n|---|---|---|---|")
    results = {}
    for name in args.workloads:
        results[name] = measure(WORKLOADS[name], device, args.rounds)
        for label, (low, median, high) in results[name].items():
            ratio = median / results[name]["non-private"][1]
            print(f"| {name} | {label} | {median:.1f} ({low:.1f} to {high:.1f}) | {ratio:.2f} |", flush=True)
    if args.json:
        with open(args.json, "w") as file:
            json.dump({"setup": setup, "quartiles_ms": results}, file, indent=2)


if __name__ == "__main__":
    main()

"""Time a private step on several one-thread ranks, beside the same step on one."""

import argparse
import os
import statistics
import subprocess
import sys
import time

import contenders
import torch
import torch.distributed as dist
from workloads import WORKLOADS

BATCHES = 20  # In the data set.


def milliseconds(step, count, batch_size):
    """For each ``batch_size`` examples that the ranks drew between them, since samples vary in size."""
    with contenders.sample_sizes() as sizes:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count if step else 0):
            step()
        dist.all_reduce(drawn := torch.tensor(sum(sizes)))
    return 1e3 * (time.perf_counter() - start) * batch_size / max(int(drawn), 1)


def measure(workload, rounds, steps):
    """Rounds are interleaved. While rank 0 runs alone, the others sleep in a barrier."""

    def trainer(workload, **options):
        torch.manual_seed(0)
        return contenders.hushgrad(workload, workload.model(), "cpu", batches=BATCHES, **options)

    contestants = {
        "one": trainer(workload, distributed=False) if dist.get_rank() == 0 else None,
        "all": trainer(workload),
        # The machine's own limit: every rank is busy with a whole run of its own, and nothing is sent.
        "apart": trainer(workload, distributed=False),
    }
    for step in contestants.values():
        milliseconds(step, 3, workload.batch_size)
    times = [
        {name: milliseconds(step, steps, workload.batch_size) for name, step in contestants.items()}
        for _ in range(rounds)
    ]
    return {name: [each[name] for each in times] for name in contestants}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="vit")
    parser.add_argument("--batch-sizes", type=int, nargs="*", help="in total; the default is the workload's")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=10, help="in each round")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [sys.executable, *launch, f"--nproc-per-node={args.ranks}", "--", *sys.argv]
        sys.exit(subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode)

    dist.init_process_group("gloo")
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    say(f"| Batch | One rank, ms | {args.ranks} ranks, ms | Speed-up (range) | With nothing shared |")
    say("|---|---|---|---|---|")
    workload = WORKLOADS[args.workload]
    for size in args.batch_sizes or [workload.batch_size]:
        times = measure(workload._replace(batch_size=size), args.rounds, args.steps)
        ratios, limits = (
            sorted(a / b for a, b in zip(times["one"], times[name], strict=True)) for name in ("all", "apart")
        )
        one, every, ratio, limit = map(statistics.median, (times["one"], times["all"], ratios, limits))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        say(f"| {size} | {one:.0f} | {every:.0f} | {ratio:.2f} ({spread}) | {limit:.2f} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

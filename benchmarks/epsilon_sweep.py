"""Take the CPU time of PLD on random settings far past the usual ones, and hold it to RDP."""

import argparse
import math
import random
import resource
import statistics
import sys
import time

from accountants import Gaussian, Poisson, epsilon, epsilon_bounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    source, times, loose, wrong = random.Random(args.seed), [], 0, []
    for _ in range(args.queries):
        ranges = (0.3, 100), (1e-6, 1), (1, 1e7), (1e-18, 1e-2)
        sigma, rate, steps, delta = (math.exp(source.uniform(*map(math.log, ends))) for ends in ranges)
        run, start = Poisson(rate, Gaussian(sigma)) * round(steps), time.process_time()
        lower, upper = epsilon_bounds(run, delta=delta)
        times.append(time.process_time() - start)
        loose += lower < 0.99 * upper
        if not 0 <= lower <= upper <= epsilon(run, delta=delta, method="rdp"):
            wrong.append(f"{run} at delta {delta}")
    print(f"{len(times)} queries: median {1e3 * statistics.median(times):.0f} ms, slowest {max(times):.1f} s")
    print(f"{loose} with bounds over 1% apart, {len(wrong)} out of order or above RDP", *wrong, sep="\n")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()

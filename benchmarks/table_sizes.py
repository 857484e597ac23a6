"""How the time and the memory of ``hushgrad train tabular`` grow with the rows of a made-up table."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

NUMBERS, CATEGORIES, CHUNK = 10, 5, 10_000


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print(*(f"c{i}" for i in range(NUMBERS + CATEGORIES)), "label", sep=",", file=file)
        for start in range(0, rows, CHUNK):
            numbers = rng.normal(size=(min(CHUNK, rows - start), NUMBERS)).round(4)
            words = rng.choice(list("abcdefgh"), (len(numbers), CATEGORIES))
            labels = np.where(numbers[:, :1] > 0, "yes", "no")
            file.writelines(",".join(row) + "\n" for row in np.hstack([numbers.astype(str), words, labels]))


def measure(rows: int) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB, which counts the mapped rows too."""
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder, "table.csv"), rows)
        settings = [f"data.path={table}", "data.target=label", "training.epochs=20", "--out", f"{folder}/out"]
        began = time.perf_counter()
        command = [sys.executable, "-m", "hushgrad", "train", "tabular", *settings]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"the run on {rows} rows failed")
        return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    print("| Rows | Time | Over the one before | Peak memory |\n|---|---|---|---|")
    before = None
    for count in parser.parse_args().rows:
        seconds, megabytes = measure(count)
        ratio = f"{seconds / before:.1f}" if before else ""
        print(f"| {count:,} | {seconds:.0f} s | {ratio} | {megabytes:.0f} MB |", flush=True)
        before = seconds

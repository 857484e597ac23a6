"""The bar that shows a run's time left, and the epsilon that it has spent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from accountants.statement import round_up
from dpsgd.resume.run_account import RunAccount


@contextmanager
def progress_bar(run: RunAccount, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step."""
    steps = run.plan.schedule.steps
    next_accounting = 0.0

    def advance() -> None:
        nonlocal next_accounting
        now = time.monotonic()
        at_end = run.steps_taken >= steps
        if shown and (now >= next_accounting or at_end):
            # It stays on the bar for some steps, so it says which one it is for.
            step = "" if at_end else f" at step {run.steps_taken}"
            bar.set_postfix_str(f"epsilon {round_up(run.ledger.epsilon(), 3)}{step}", refresh=False)
            accounting_seconds = time.monotonic() - now
            next_accounting = now + min(max(0.2, 100 * accounting_seconds), 60)  # 1% of the time.
        bar.update()

    with tqdm(total=steps, initial=run.steps_taken, unit="step", disable=not shown) as bar:
        yield advance

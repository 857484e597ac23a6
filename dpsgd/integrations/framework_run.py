"""The trainer inside a framework that owns the loop, the optimizer and the checkpoints."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from accountants import Ledger, Statement, runs, storage
from dpsgd.errors import CheckpointError
from dpsgd.integrations.collated_rows import CollatedRows
from dpsgd.integrations.privacy_state import StoredRun, read_state, write_state
from dpsgd.integrations.settings import PrivacySettings
from dpsgd.resume.run_state import ManualRelease
from dpsgd.resume.terms import Terms, changed_term, changed_terms
from dpsgd.trainer import Trainer


class FrameworkRun:
    """One ledger, and the runs that a framework makes on it.

    Privacy:
        The framework never sees a training batch. Its optimizer gets the gradient that :class:`Trainer` has
        sampled, clipped, charged and noised, so all that it does is post-processing. The state holds nothing
        of the data but its size, and no generator.
    """

    def __init__(self, settings: PrivacySettings) -> None:
        self.settings = settings
        self.ledger = _ledger_for(settings)
        self._trainer: Trainer | None = None
        self._restored: StoredRun | None = None
        self._rows: CollatedRows
        self._last_step = 0  # Of the plan, as the framework counts.

    @property
    def steps_left(self) -> int:
        if self._trainer is None:
            return 0
        return self._trainer.steps - self._trainer.steps_taken

    def restore(self, stored: Any, checkpoint: object) -> None:
        """Take up the ledger that ``checkpoint`` has ``stored``. The next :meth:`begin` can go on from it."""
        try:
            state = read_state(stored)
            if runs.in_a_file(self.ledger) != state.ledger_in_a_file:
                home = "in a file" if state.ledger_in_a_file else "in memory"
                raise ValueError(f"its ledger was {home}; give the same one")
            for name in ("epsilon", "delta"):
                change = changed_term(name, getattr(self.settings, name), state.run.terms[name])
                if change is not None:
                    raise ValueError(f"{change}; make it as it was")
            runs.restore(self.ledger, storage.parse(state.ledger_text, "of the checkpoint"), None)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"checkpoint {checkpoint} cannot be resumed: {error}") from None
        self._trainer = None
        self._restored = state.run

    def require_on_ledger(self, stored: Any, checkpoint: object) -> None:
        """Raise ``CheckpointError`` unless the run that ``checkpoint`` has ``stored`` is on the ledger."""
        name = stored.get("name") if isinstance(stored, dict) else None
        if not isinstance(name, str) or name not in runs.record_of(self.ledger).runs:
            raise CheckpointError(
                f"checkpoint {checkpoint} is of another run, which this epsilon does not cover, and was not "
                "loaded; give each run a folder of its own"
            )

    def begin(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        rows: CollatedRows,
        loss_fn: Callable[[Any], Tensor],
        *,
        batch_size: int,
        max_grad_norm: float,
        last_step: int,
        steps_done: int,
        resuming: bool,
        distributed: bool,
        other_models: Sequence[nn.Module] = (),
    ) -> None:
        """Plan the framework's steps from ``steps_done`` to ``last_step``.

        When ``resuming``, the latest plan serves if it is still the same. Otherwise a new plan is charged
        beside it. The loss may run ``other_models``, which can no more store data than ``model`` can.
        """
        settings = self.settings
        units = settings.units or len(rows)
        terms: Terms = dict(
            epsilon=settings.epsilon,
            noise_multiplier=settings.noise_multiplier,
            delta=settings.delta,
            mechanism=settings.mechanism,
            clipping=settings.clipping,
            units=units,
            batch_size=min(batch_size, units),
            max_grad_norm=max_grad_norm,
        )
        for name in ("bands", "max_batch_size"):
            if getattr(settings, name) is not None:
                terms[name] = getattr(settings, name)
        steps = last_step - steps_done
        resume_from = None
        earlier = self._latest_run() if resuming else None
        by_person = rows.people is not None
        unit: Terms = dict(unit_ids=by_person, rows_per_unit=settings.rows_per_unit if by_person else None)
        if earlier is not None and self._is_same_plan(earlier, unit | terms, last_step):
            steps = earlier.terms["steps"]
            last_step = earlier.last_step
            resume_from = earlier.position
            terms["bands"] = earlier.terms.get("bands")  # They may have been chosen for the user.
        if steps <= 0:
            return

        self._trainer = Trainer(
            model,
            _NoUpdateOptimizer(optimizer),
            rows.dataset,
            _UnitLoss(lambda example: rows.loss(loss_fn, example), other_models),
            **terms,
            unit_ids=rows.unit_ids,
            rows_per_unit=settings.rows_per_unit,
            steps=steps,
            bands_memory_gb=settings.bands_memory_gb,
            ledger=self.ledger,
            seed=settings.seed,
            physical_batch_size=settings.physical_batch_size,
            distributed=distributed,
            manual_release=ManualRelease(resume_from),
        )
        self._rows = rows
        self._last_step = last_step

    def step(self) -> None:
        """Leave a noised gradient on each of the optimizer's parameters."""
        assert self._trainer is not None
        self._trainer.step()
        self._rows.warn_if_scattered()

    def state(self) -> dict[str, Any] | None:
        """Return plain values for a checkpoint, or None before any run."""
        run = self._latest_run()
        if run is None:
            return None
        return write_state(run, self.ledger, self._statement())

    def require_finite(self) -> None:
        """Before weights are saved, raise ``NotFinite`` if the run has diverged."""
        if self._trainer is not None:
            self._trainer.finite_weights.require(self._trainer.model)

    def require_release(self) -> None:
        """Before a checkpoint is written, raise if a copy of this run has used the budget for its steps."""
        if self._trainer is not None:
            self._trainer.run_state.require_release()

    def release(self) -> None:
        """Note that the steps so far may have been seen. To redo them is then a new charge."""
        if self._trainer is not None:
            self._trainer.run_state.release()

    def statement(self) -> Statement:
        """Return the guarantee. Whoever asks for it may publish, so the steps so far are released."""
        self.release()
        return self._statement()

    def _statement(self) -> Statement:
        if self._trainer is not None:
            return self._trainer.statement()
        units = None if self._restored is None else self._restored.terms["units"]
        return self.ledger.statement(units=units)

    def _latest_run(self) -> StoredRun | None:
        if self._trainer is None:
            return self._restored
        run_state = self._trainer.run_state
        return StoredRun(run_state.position, run_state.terms, self._last_step)

    def _is_same_plan(self, earlier: StoredRun, terms: Terms, last_step: int) -> bool:
        """Return False if a new plan can follow ``earlier``, and raise if none can."""
        changes = changed_terms(terms | {"seed": self.settings.seed is not None}, earlier.terms)
        if last_step > earlier.last_step:
            changes["steps"] = f"it was planned for {earlier.last_step} steps, not {last_step}"
        for name, change in changes.items():
            # A budget is spent whole on its first plan. And with another size or batch, the framework would
            # lose its count of the steps left.
            if self.settings.epsilon is not None or name in ("unit_ids", "units", "batch_size"):
                raise CheckpointError(f"the run cannot go on: {change}; make it as it was")
        return not changes


class _UnitLoss(nn.Module):
    """A framework's loss, as a module, since the trainer guards the modules that such a loss holds."""

    def __init__(self, loss_fn: Callable[[Any], Tensor], other_models: Sequence[nn.Module]) -> None:
        super().__init__()
        self._loss_fn = loss_fn
        self.other_models = nn.ModuleList(other_models)

    def forward(self, model: nn.Module, example: Any) -> Tensor:
        return self._loss_fn(example)


class _NoUpdateOptimizer(Optimizer):
    """Has the groups of the framework's optimizer, and leaves the update to it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._optimizer.param_groups

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _ledger_for(settings: PrivacySettings) -> Ledger:
    if settings.ledger is not None:
        return settings.ledger
    assert settings.delta is not None  # It was checked.
    budget = math.inf if settings.epsilon is None else settings.epsilon
    return Ledger(epsilon=budget, delta=settings.delta)

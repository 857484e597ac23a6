"""What a training run may claim in its report: its guarantee, its charges and its settings. All is public."""

import math
from dataclasses import replace
from typing import Any

import dpsgd
from accountants import EpsilonDelta, Event, Gaussian, Ledger, Statement, epsilon
from accountants.statement import EXACT, NOISED
from accountants.training import BandedGaussian
from hushgrad.config.loading import applies_to, as_dict
from hushgrad.config.schema import BUILT_IN, NETWORKS, FeaturesConfig
from hushgrad.release.report import PUBLIC_KEYS, itemised_statement, not_covered
from hushgrad.shared_ledger import SharedLedger
from hushgrad.tasks.base import PreparedTask
from hushgrad.train.budget import BudgetPlan
from hushgrad.train.setup import TrainingSetup
from hushgrad.user_code import public_name

_CURVE_POINTS = 8
_HELD_OUT = "Metrics on the held-out units. They take no part in training, so this adds nothing."
_WARM_START = "The earlier release that training started from"
_SPLIT = "Units were held out independently, at random and in secret. The guarantee covers them too."
_BESIDE_THE_COUNT = " That leaves aside the exact number of units, which tells such an attacker who is in it."


def privacy_section(
    setup: TrainingSetup,
    trainer: dpsgd.Trainer,
    parallel_charge: Gaussian | None,
    shared_ledger: SharedLedger | None,
) -> dict[str, Any]:
    """Return the report's ``privacy``. ``parallel_charge`` falls on the held-out units alone."""
    return section_for_ledger(setup, trainer, trainer.ledger, parallel_charge, shared_ledger)


def section_for_ledger(
    setup: TrainingSetup,
    trainer: dpsgd.Trainer,
    ledger: Ledger,
    parallel_charge: Event | None,
    shared_ledger: SharedLedger | None,
) -> dict[str, Any]:
    """Do as :func:`privacy_section` where the plan is on ``ledger``, as a search's is."""
    plan = setup.plan
    delta = setup.config.privacy.delta
    charges = plan.charges()
    if ledger.charges != tuple(charges.values()):
        raise RuntimeError("the ledger differs from the plan, so nothing is released; please report this")

    statement = trainer.statement()
    statement = replace(
        statement,
        epsilon=ledger.planned_epsilon(),
        units=plan.count.units,
        units_kind=plan.count.kind,
        notes=(*statement.notes, *_notes(setup, shared_ledger)),
        not_covered=not_covered(
            setup.config.data.name,
            setup.task.not_covered,
            public_test=not setup.task.units.holdout,
            pretrained=_may_be_pretrained(setup),
        ),
    )
    own_epsilon = statement.epsilon

    # A unit is either trained on or held out, so it is exposed to only one of these.
    exposures: list[Event] = [plan.event()]
    if parallel_charge is not None:
        charges[_HELD_OUT] = parallel_charge
        exposures.append(parallel_charge)
    if plan.count.kind == NOISED:
        # Another count would have given other charges. All that they share is the budget.
        exposures = [EpsilonDelta(own_epsilon, delta)]

    warm_start = setup.warm_start
    if warm_start is not None and warm_start.cost is not None:
        total = _basic_composition(EpsilonDelta(own_epsilon, delta), warm_start.cost)
        seeded = statement.seeded or warm_start.seeded
        statement = replace(statement, epsilon=total.epsilon, delta=total.delta, seeded=seeded)
        charges = {_WARM_START: warm_start.cost, **charges}
        exposures = [total]

    section = itemised_statement(statement, charges, exposures, delta)
    if _has_published_exact_count(setup):
        section["in_plain_words"] += _BESIDE_THE_COUNT
    section["enabled"] = True
    section["epsilon_of_this_run"] = own_epsilon
    if shared_ledger is not None:
        section["ledger"] = shared_ledger.report_section()
    return section | {
        "schedule": trainer.schedule.to_dict(),
        "noise_multiplier": trainer.noise_multiplier,
        "sample_rate": trainer.sample_rate,
        "steps": trainer.steps,
        "max_grad_norm": trainer.max_grad_norm,
        "curve": _curve(plan, delta, own_epsilon),
    }


def baseline_privacy_section(setup: TrainingSetup) -> dict[str, Any]:
    """Return the report's ``privacy`` for a run that has none."""
    nothing = Statement(epsilon=math.inf, delta=0.0, units=None, charges=(), seeded=False, not_covered=())
    return nothing.to_dict() | {
        "delta": None,
        "unit": None,
        "neighbours": None,
        "accountant": None,
        "enabled": False,
        "guarantee": "NOT PRIVATE. This is a baseline, trained with no noise. Do not publish it.",
        "assumptions": [],
        "steps": setup.plan.schedule.steps,
    }


def settings_section(setup: TrainingSetup, task: PreparedTask) -> dict[str, Any]:
    """Return the public settings that had an effect, with the values that were derived for empty ones."""
    config = setup.config
    schedule = setup.plan.schedule
    values = as_dict(config) | {
        "model.name": task.metadata.get("model") or public_name(config.model.name),
        "privacy.max_grad_norm": task.max_grad_norm,
        "training.epochs": config.training.epochs or round(schedule.steps * schedule.sample_rate, 2),
        "training.batch_size": schedule.batch_size,
        "training.learning_rate": setup.learning_rate(task),
    }
    if isinstance(schedule, BandedGaussian):
        values["privacy.bands"] = schedule.bands
    if config.training.loss:
        values["training.loss"] = public_name(config.training.loss)
    unused = _unused_keys(setup, task)
    return {
        key: values[key]
        for key in PUBLIC_KEYS
        if values[key] is not None and key not in unused and applies_to(key, config.data.name)
    }


def _notes(setup: TrainingSetup, shared_ledger: SharedLedger | None) -> list[str]:
    """Return what the command assumes, beyond what the trainer does."""
    notes = []
    if setup.task.units.holdout:
        notes.append(_SPLIT)
    if setup.warm_start is not None:
        notes.extend(setup.warm_start.notes)
    if shared_ledger is not None:
        same_data = setup.warm_start is not None and setup.warm_start.cost is not None
        notes.extend(shared_ledger.notes(warm_start=same_data))
    return notes


def _may_be_pretrained(setup: TrainingSetup) -> bool:
    return setup.config.model.name not in NETWORKS or setup.warm_start is not None


def _has_published_exact_count(setup: TrainingSetup) -> bool:
    """Return whether this release, or one that it includes, gives the exact size of private data."""
    if setup.task.is_public:
        return False
    return setup.plan.count.kind == EXACT or (setup.warm_start is not None and setup.warm_start.exact_count)


def _basic_composition(first: EpsilonDelta, second: EpsilonDelta) -> EpsilonDelta:
    just_below_one = math.nextafter(1, 0)
    delta = min(_sum_rounded_up(first.delta, second.delta), just_below_one)
    return EpsilonDelta(_sum_rounded_up(first.epsilon, second.epsilon), delta)


def _sum_rounded_up(a: float, b: float) -> float:
    total = a + b
    lost_in_rounding = math.fsum([a, b, -total])
    return math.nextafter(total, math.inf) if lost_in_rounding > 0 else total


def _curve(plan: BudgetPlan, delta: float, final_epsilon: float) -> list[list[float]]:
    """Return [steps, epsilon] at a few points, which lie closer at the start, where the curve is steep."""
    shares = [(point / _CURVE_POINTS) ** 2 for point in range(_CURVE_POINTS + 1)]
    step_counts = sorted({1, *(round(plan.schedule.steps * share) for share in shares)})
    return [[steps, min(epsilon(plan.event(steps), delta=delta), final_epsilon)] for steps in step_counts]


def _unused_keys(setup: TrainingSetup, task: PreparedTask) -> set[str]:
    """Return the keys whose values had no effect on this run."""
    config = setup.config
    unused = set()

    if config.data.unit is None:
        unused.add("data.rows_per_unit")
    if not setup.task.units.holdout:
        unused.add("data.holdout")

    has_hidden_layer = config.model.name in NETWORKS and config.model.name != "linear"
    if config.data.name not in BUILT_IN and not has_hidden_layer:
        unused.add("model.hidden")
    is_pretrained = bool(task.metadata) and "hidden" not in task.metadata
    if not is_pretrained or config.model.tune != "lora":
        unused.add("model.lora_rank")

    if config.features == FeaturesConfig():
        unused.update(key for key in PUBLIC_KEYS if key.startswith("features."))
    if config.features.name != "scattering":
        unused.add("features.normalise")
    if not config.features.components:
        unused.add("features.share")

    if config.privacy.enabled:
        unused.add("privacy.enabled")
    else:
        unused.update(key for key in PUBLIC_KEYS if key.startswith("privacy.") and key != "privacy.enabled")
    return unused

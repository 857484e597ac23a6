"""Privacy accounting: describe what ran as an event, and get a true epsilon for it.

>>> run = Poisson(0.01, Gaussian(4.0)) * 10_000
>>> round(epsilon(run, delta=1e-5), 2)
0.95
"""

from accountants.calibration import calibrate
from accountants.events import Event, Gaussian, Laplace, Poisson
from accountants.ledger import BudgetExceeded, Ledger
from accountants.methods import epsilon, epsilon_bounds
from accountants.randomness import SecureRandom
from accountants.statement import Statement

__all__ = [
    "BudgetExceeded",
    "Event",
    "Gaussian",
    "Laplace",
    "Ledger",
    "Poisson",
    "SecureRandom",
    "Statement",
    "calibrate",
    "epsilon",
    "epsilon_bounds",
]

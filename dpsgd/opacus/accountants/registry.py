"""Accountants by name."""

from typing import NoReturn

from accountants import checks
from dpsgd.opacus.accountants.accountant import IAccountant
from dpsgd.opacus.accountants.prv import PRVAccountant
from dpsgd.opacus.accountants.rdp import RDPAccountant


def create_accountant(mechanism: str) -> IAccountant:
    if mechanism == "gdp":
        GaussianAccountant()
    return (
        RDPAccountant()
        if checks.one_of("accountant", mechanism, ("prv", "rdp")) == "rdp"
        else PRVAccountant()
    )


def GaussianAccountant() -> NoReturn:
    raise ValueError("accountant is 'gdp', whose epsilon is an estimate that can be too low; use 'prv'")

"""Verifies a history against Efface's guarantees, independently of their implementation.

A call takes effect at one instant between its start and its end, or, if its outcome is unknown, at
any later time or never. A violation is reported only if no such choice explains the history.
"""

from typing import NamedTuple

from chaos.checker import erasure_rules, final_rules, key_rules, record_rules, subject_rules
from chaos.checker.model import HistoryModel
from chaos.history import Failure


class Violation(NamedTuple):
    kind: str
    evidence: str


def check_history(history):
    return find_violations(HistoryModel(history))


def find_violations(model):
    violations = [Violation("failure", failure.message) for failure in model.events[Failure]]
    for rules in (record_rules, erasure_rules, key_rules, subject_rules, final_rules):
        violations += [Violation(kind, str(evidence)) for kind, evidence in rules.check_all(model)]
    return violations

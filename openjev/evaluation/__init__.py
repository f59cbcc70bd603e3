"""Calibrating a model, scoring it, and checking how it behaves."""

from ..answers_openjev import least_cost_action
from .checks import check
from .fitting import calibrate
from .metrics import METRIC_PATH, compute_metrics
from .report import write_report
from .scoring import evaluate

__all__ = ["METRIC_PATH", "calibrate", "check", "compute_metrics", "evaluate", "least_cost_action", "write_report"]

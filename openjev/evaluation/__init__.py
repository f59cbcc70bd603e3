"""Calibrating a model, scoring it, and checking how it behaves."""

from .fitting import calibrate
from .metrics import METRIC_PATH, compute_metrics
from .scoring import evaluate

__all__ = ["METRIC_PATH", "calibrate", "compute_metrics", "evaluate"]

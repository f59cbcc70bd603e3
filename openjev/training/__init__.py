"""Training decision models with Transformers' Trainer: cross-entropy and other proper scores, then reinforcement."""

from .arguments import DecisionTrainingArguments
from .callback import ReinforceCallback, choose_replay
from .collator import DecisionCollator
from .losses import Brier, Decisions, LogLoss, Loss, RankedProbability, Spherical
from .objectives import ExactReinforce, GaussianLogits, Reinforce, parse_loss
from .splits import split_examples
from .teaching import read_unlabelled, teach
from .trainer import DecisionTrainer

__all__ = [
    "Brier",
    "DecisionCollator",
    "DecisionTrainer",
    "DecisionTrainingArguments",
    "Decisions",
    "ExactReinforce",
    "GaussianLogits",
    "LogLoss",
    "Loss",
    "RankedProbability",
    "Reinforce",
    "ReinforceCallback",
    "Spherical",
    "choose_replay",
    "parse_loss",
    "read_unlabelled",
    "split_examples",
    "teach",
]

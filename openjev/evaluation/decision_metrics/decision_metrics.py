"""OpenJev's metrics as a module of the `evaluate` library: `evaluate.load(openjev.evaluation.METRIC_PATH)`."""

from collections.abc import Sequence

import datasets
import evaluate

# `evaluate.load` runs a copy of this file from its cache, where a relative import would find nothing.
from openjev.evaluation.metrics import score_questions, summarise, truth_of

INPUTS = """
Args:
    predictions: Each question's probabilities, in option order.
    references: Each question's right option as an index, or its target distribution.
    types: Each question's type. With "score" among them, `rps` and `level_error` are added.
"""


class DecisionMetrics(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        shares = datasets.Sequence(datasets.Value("float64"))
        return evaluate.MetricInfo(
            description="Accuracy, Brier score, log loss, calibration error and selective risk of typed decisions.",
            citation="",
            inputs_description=INPUTS,
            features=[
                datasets.Features({"predictions": shares, "references": reference})
                for reference in (datasets.Value("int64"), shares)
            ],
        )

    def _compute(
        self,
        predictions: Sequence[Sequence[float]],
        references: Sequence[int | Sequence[float]],
        types: Sequence[str] | None = None,
    ) -> dict[str, float]:
        predictions = list(predictions)
        for index, row in enumerate(predictions):
            if not (abs(sum(row) - 1) < 0.02 and min(row) >= 0):
                raise ValueError(f"prediction {index} is not a distribution; give probabilities, not logits")
        labelled = zip(references, map(len, predictions), types or ["choice"] * len(predictions), strict=True)
        return summarise(score_questions(predictions, [truth_of(*question) for question in labelled]))

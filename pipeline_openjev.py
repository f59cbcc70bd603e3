"""`pipeline("decision")`, with the input and output of Transformers' own task of that name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from transformers import Pipeline

from .questions_openjev import parse_json

STREAMED_TOGETHER = 64


class DecisionPipeline(Pipeline):
    """Takes a request, its JSON, or a state with `questions=`, and returns the answers by id.

    A list gives a list and an iterator gives an iterator; their requests share packed passes, so `batch_size` is
    not needed. Other keywords are those of `decide_batch`.

    Transformers finds this class only from a model's name. For a model that is loaded, call `DecisionPipeline(model)`.
    """

    _load_tokenizer = False  # The model brings its own.

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        questions = {"questions": kwargs.pop("questions")} if "questions" in kwargs else {}
        return questions, kwargs, {}

    def __call__(self, inputs: Any, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        asked, options, _ = self._sanitize_parameters(**kwargs)
        asked, options = self._preprocess_params | asked, self._forward_params | options

        def run(items: Any) -> list[Any]:
            return self._forward([self.preprocess(item, **asked) for item in items], **options)

        if hasattr(inputs, "columns"):  # A data frame would give the names of its columns.
            raise TypeError("pass one column of the table, or its rows as a list")
        if isinstance(inputs, str | Mapping):
            return run([inputs])[0]
        if isinstance(inputs, Iterator):
            chunks = iter(lambda: list(islice(inputs, batch_size or STREAMED_TOGETHER)), [])
            return (answers for chunk in chunks for answers in run(chunk))
        return run(inputs)

    def preprocess(self, input_: Any, **asked: Any) -> Any:
        if asked:
            return {"state": input_, **asked}
        return parse_json(input_) if isinstance(input_, str) else input_

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        return self.model.decide_batch(input_tensors, **options)

    def postprocess(self, model_outputs: Any, **unused: Any) -> Any:
        return model_outputs

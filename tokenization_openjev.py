"""The backbone's tokenizer, with a way to encode users' text that never yields a control token."""

from __future__ import annotations

import re
import threading
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

# Tokenizers leave some control tokens unmarked, such as Qwen's <think>; their spelling gives them away.
_MARKUP = re.compile(r"<.+>|\[.+\]")
CACHED_TEXTS, CACHED_LENGTH = 20_000, 400
_SETTINGS_LOCK = threading.Lock()


class PairTemplate(NamedTuple):
    """The ids around two texts, `opening a middle b closing`, and the token type of `b closing`."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    second_type: int


class Delimiters(NamedTuple):
    cls: int
    sep: int
    mask: int


class OpenJevTokenizer(PreTrainedTokenizerFast):
    """Wraps any fast tokenizer, so that a checkpoint encodes the same way whatever class its backbone came with."""

    @classmethod
    def wrap(cls, tokenizer: PreTrainedTokenizerBase) -> OpenJevTokenizer:
        return cls(
            tokenizer_object=tokenizer.backend_tokenizer,
            model_input_names=tokenizer.model_input_names,
            model_max_length=tokenizer.model_max_length,
            chat_template=tokenizer.chat_template,
            **tokenizer.special_tokens_map,
        )

    def encode_text(self, text: str) -> list[int]:
        """The ids of `text` alone. A control token's spelling, such as `[SEP]`, is encoded as ordinary characters."""
        backend = self.backend_tokenizer
        with _SETTINGS_LOCK:  # An ordinary call of the tokenizer leaves its own settings on the backend.
            if backend.truncation or backend.padding or not backend.encode_special_tokens:
                backend.no_truncation()
                backend.no_padding()
                backend.encode_special_tokens = True
        ids = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if self.control_ids.isdisjoint(ids):
            return ids
        # SentencePiece vocabularies list their control tokens as pieces, so these match all the same.
        return [piece for token in ids for piece in (self._spell(token) if token in self.control_ids else [token])]

    def encode_recurring(self, text: str) -> list[int]:
        """`encode_text` for questions and options, whose ids are kept if short. Callers must not change the list."""
        if (ids := self._recent.get(text)) is None:
            ids = self.encode_text(text)
            if len(self._recent) >= CACHED_TEXTS:
                self._recent.clear()
            if len(text) <= CACHED_LENGTH:
                self._recent[text] = ids
        return ids

    @cached_property
    def _recent(self) -> dict[str, list[int]]:
        return {}

    @cached_property
    def control_ids(self) -> frozenset[int]:
        added = self.added_tokens_decoder.items()
        ids = {index for index, token in added if token.special or _MARKUP.fullmatch(token.content)}
        # The unknown token stands for real text, unless it doubles as a control token, as in GPT-2.
        return frozenset(ids - ({self.unk_token_id} - {self.eos_token_id, self.bos_token_id}))

    def delimiters(self) -> Delimiters:
        """`[CLS]`, `[SEP]` and `[MASK]`. The end-of-text token stands in for any that a causal model lacks."""
        ids = [self.cls_token_id, self.sep_token_id, self.mask_token_id]
        if None in ids and self.eos_token_id is None:
            raise ValueError("this family needs a tokenizer with cls, sep and mask tokens, or an eos token; add them")
        return Delimiters(*(self.eos_token_id if token is None else token for token in ids))

    def pair_template(self) -> PairTemplate:
        pair = self("a", "a", return_token_type_ids=True)
        ids, owners = pair["input_ids"], pair.sequence_ids()
        first, second = ([index for index, owner in enumerate(owners) if owner == side] for side in (0, 1))
        second_type = pair["token_type_ids"][second[0]] if "token_type_ids" in self.model_input_names else 0
        return PairTemplate(ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :], second_type)

    def _spell(self, token: int) -> list[int]:
        backend = self.backend_tokenizer
        return [piece.id for character in backend.id_to_token(token) for piece in backend.model.tokenize(character)]

    def _add_tokens(self, *args: Any, **kwargs: Any) -> int:
        self.__dict__.pop("control_ids", None)
        self._recent.clear()
        return super()._add_tokens(*args, **kwargs)


OpenJevTokenizer.register_for_auto_class()

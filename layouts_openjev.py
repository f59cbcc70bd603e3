"""Layouts turn a request into segments of token ids and the spans that the head reads. They know no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from math import ceil

from .configuration_openjev import OpenJevConfig
from .packing_openjev import Encoding, Reading, Segment, Span
from .questions_openjev import Content, Option, Question, Request, RequestError, render
from .tokenization_openjev import OpenJevTokenizer

# Text that is longer than both of these cannot fit, and is refused without being tokenised.
CHARACTERS_PER_TOKEN = 32
ALWAYS_TOKENISED = 100_000
SENTENCE_ENDS = (".", "!", "?", "}")
USE_TOURNAMENT = "use model.tournament, which asks it in groups"


class Layout:
    """The base of every layout. A subclass takes its settings from `config.layout` and implements `arrange`."""

    reads_images = False
    order_matters: bool = False  # whether the order of a choice's options changes its answer
    questions_meet = False  # whether the questions of a request share one row, and so change each other's answers

    def __init__(self, config: OpenJevConfig, tokenizer: OpenJevTokenizer) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.tokenize = tokenizer.encode_recurring

    def encode(self, request: Request, truncate: bool = False) -> Encoding:
        if request.images and not self.reads_images:
            raise RequestError(f"a model of the {self.config.family} family reads no images; remove them", ("images",))
        return self.arrange(request, Reader(self, truncate))

    def arrange(self, request: Request, read: Reader) -> Encoding:
        raise NotImplementedError


class Reader:
    """Tokenises the texts of one request, and holds it to the model's limits."""

    def __init__(self, layout: Layout, truncate: bool) -> None:
        self.layout = layout
        self.truncate = truncate
        self.limit = layout.config.max_branch_tokens
        self._total, self._total_limit = 0, layout.config.max_request_tokens

    def __call__(self, text: str, question: Question) -> list[int]:
        """The ids of a question's instructions, or of one of its options."""
        if self._hopeless(text):
            raise too_long(question, f"it holds a text of {len(text):,} characters", self.limit, "shorten it")
        return self.count(self.layout.tokenize(text))

    def state(self, text: str) -> list[int]:
        """The ids of the whole state. They count towards the request once `fit` has cut them to size."""
        if self._hopeless(text) and not self.truncate:
            raise too_long(None, f"the state has {len(text):,} characters", self.limit)
        return self.layout.tokenizer.encode_text(text)

    def fit(self, state: list[int], needs: Sequence[tuple[int, Question]]) -> tuple[list[int], int]:
        """As much of the state as fits beside the tokens that each question needs, and how many tokens were cut."""
        need, question = max(needs, key=lambda pair: pair[0])
        if need >= self.limit:
            raise too_long(question, f"with its longest option it has {need:,} tokens", self.limit, "shorten it")
        kept = self.count(state[: self.room(state, need, question)])
        return kept, len(state) - len(kept)

    def fit_row(self, state: list[int], request: Request, need: int, most: int | None = None) -> tuple[list[int], int]:
        """`fit` for one row in which all questions together `need` tokens. The state may have `most` at most."""
        if need > self.limit:
            found = f"the questions share one row of {need:,} tokens, and the limit is {self.limit:,} tokens"
            remedy = f"ask them in several requests, or for a wide choice {USE_TOURNAMENT}"
            raise RequestError(f"{found}; {remedy}", ("questions",), "tokens")
        if most is not None and len(state) > most and not self.truncate:
            raise too_long(None, f"the state has {len(state):,} tokens", most)
        kept = self.count(state[:most][: self.room(state, need)])
        return kept, len(state) - len(kept)

    def room(self, state: list[int], need: int, question: Question | None = None) -> int:
        """The tokens left for the state beside those that one question, or all, `need`. Refuses a cut not asked for."""
        if len(state) + need > self.limit and not self.truncate:
            asked = "this question" if question else "the questions"
            found = f"the state ({len(state):,}) and {asked} ({need:,}) make {len(state) + need:,} tokens"
            raise too_long(question, found, self.limit)
        return max(0, self.limit - need)

    def _hopeless(self, text: str) -> bool:
        return len(text) > max(ALWAYS_TOKENISED, CHARACTERS_PER_TOKEN * self.limit)

    def count(self, ids: list[int]) -> list[int]:
        """Add ids to the request's total."""
        self._total += len(ids)
        if self._total > self._total_limit:
            found = f"the state and questions make at least {self._total:,} tokens"
            raise too_long(None, found, self._total_limit, "ask the questions in several requests")
        return ids


def too_long(
    question: Question | None, found: str, limit: int, remedy: str = "shorten the state or pass truncate=True"
) -> RequestError:
    place, path = (f"question {question.id!r}: ", ("questions", question.id)) if question else ("", ("state",))
    return RequestError(f"{place}{found}, and the limit is {limit:,} tokens; {remedy}", path, "tokens")


def described(name: str, description: Content | None) -> str:
    return f"{name}: {text}" if (text := render(description)) else name


class TaggedBranches(Layout):
    """state > question > option for a causal backbone, each between plain-text tags and read at its last token."""

    def __init__(
        self,
        config: OpenJevConfig,
        tokenizer: OpenJevTokenizer,
        add_bos_token: bool = False,
        max_decision_tokens: int | None = None,
    ) -> None:
        super().__init__(config, tokenizer)
        self.max_decision_tokens = max_decision_tokens
        self.opening = [tokenizer.bos_token_id] if add_bos_token else []
        self.closing = self.tokenize("</STATE>\n")

    def arrange(self, request: Request, read: Reader) -> Encoding:
        state = read.state(f"<STATE>{render(request.state, compact=True)}</STATE>\n")
        branches, needs = [], []
        for question in request.questions:
            prompt = read(f"<QUESTION>{render(question.instructions, compact=True)}</QUESTION>\n", question)
            options = [read(self.option_text(option), question) for option in question.options]
            branches.append((question, prompt, options))
            needs.append((len(self.opening) + len(prompt) + max(map(len, options)), question))
        state, dropped = read.fit(state, needs)
        if dropped:  # The cut must not take the closing tag with it.
            state = (state[: -len(self.closing)] + self.closing)[-len(state) :]

        root = Segment(self.opening + state)
        readings = []
        for question, prompt, options in branches:
            stem = Segment(prompt, root)
            if self.max_decision_tokens and (size := stem.end + sum(map(len, options))) > self.max_decision_tokens:
                found = f"with the state and all its options it has {size:,} tokens"
                raise too_long(question, found, self.max_decision_tokens, f"shorten it, or {USE_TOURNAMENT}")
            readings.append(Reading(question.type, stem.span(-1), [Segment(ids, stem).span(-1) for ids in options]))
        return Encoding(readings, [dropped] * len(readings))

    @staticmethod
    def option_text(option: Option) -> str:
        description = render(option.description, compact=True)
        criteria = "" if option.description is None else f"<CRITERIA>{description}</CRITERIA>"
        return f"<OPTION><NAME>{render(option.name, compact=True)}</NAME>{criteria}</OPTION>"


class PairLayout(Layout):
    """Layouts that put the state first in the backbone's template for two texts, as the premise of an NLI model."""

    def __init__(self, config: OpenJevConfig, tokenizer: OpenJevTokenizer) -> None:
        super().__init__(config, tokenizer)
        self.template = tokenizer.pair_template()
        self.frame = len(self.template.opening + self.template.middle + self.template.closing)
        self.classified = config.backbone_class != "AutoModel"
        self.mean_pooled = getattr(config.text_config, "classifier_pooling", None) == "mean"

    def pooled(self, segment: Segment) -> Span:
        """The tokens that the backbone's classifier pools."""
        return segment.span() if self.mean_pooled else segment.span(0, 1)

    @staticmethod
    def option_texts(question: Question) -> list[str | None]:
        """What each option claims. A noul's instructions are the claim of "true", and "false" has none of its own."""
        if question.type == "noul":
            false, true = (render(option.description) for option in question.options)
            return [false or None, true if true or question.instructions else None]
        return [described(render(option.name).replace("_", " "), option.description) for option in question.options]


class PairedBranches(PairLayout):
    """`[CLS] state [SEP]` > `instructions` > `[CLS] option [SEP]` for an encoder, read at the option's `[CLS]`.

    Over an NLI classifier that `[CLS]` takes position 0, so that a branch looks like a premise and its hypothesis.

    A state of more than `state_window` tokens is read in windows of at most that many, so that its cost grows with its
    length and not with the square. A window sees itself, `[CLS]` and `[SEP]`. Questions and options see all windows.
    """

    def __init__(self, config: OpenJevConfig, tokenizer: OpenJevTokenizer, state_window: int | None = None) -> None:
        super().__init__(config, tokenizer)
        if state_window is not None and state_window < 1:
            raise ValueError(f"state_window must be at least 1, not {state_window}")
        self.state_window = state_window

    def arrange(self, request: Request, read: Reader) -> Encoding:
        opening, middle, closing, _ = self.template
        state = read.state(render(request.state))
        branches, needs = [], []
        for question in request.questions:
            prompt = read(render(question.instructions), question)
            options = [text if text is None else read(text, question) for text in self.option_texts(question)]
            branches.append((question, prompt, options))
            needs.append((self.frame + len(opening) + len(prompt) + max(len(ids or ()) for ids in options), question))
        state, dropped = read.fit(state, needs)

        windows = self.windows(state)
        root = Segment(opening + state + middle, lanes=windows and [0] * len(opening) + windows + [0] * len(middle))
        readings = []
        for question, prompt, options in branches:
            stem = Segment(prompt, root, types=self.second_types(prompt)) if prompt else root
            leaves = [None if ids is None else self.pooled(self.leaf(ids + closing, stem)) for ids in options]
            readings.append(Reading(question.type, stem.span(-1) if prompt else None, leaves))
        return Encoding(readings, [dropped] * len(readings))

    def windows(self, state: list[int]) -> list[int] | None:
        """Each token's window, from 1. They are about equally long, since facts in a short last one are missed."""
        if not (size := self.state_window) or len(state) <= size:
            return None
        ends = [token.endswith(SENTENCE_ENDS) for token in self.tokenizer.convert_ids_to_tokens(state)]
        numbers: list[int] = []
        for number in count(1):
            start = len(numbers)
            if (left := len(state) - start) <= size:
                break
            even = ceil(left / ceil(left / size))
            near = range(even - even // 4, min(even + even // 4, size) + 1)
            closing = [kept for kept in near if ends[start + kept - 1]]
            numbers += [number] * min(closing, key=lambda kept: abs(kept - even), default=even)
        return numbers + [number] * left

    def leaf(self, ids: list[int], stem: Segment) -> Segment:
        opening = self.template.opening
        types = self.second_types(ids) and [0] * len(opening) + [self.template.second_type] * len(ids)
        if not self.classified:
            return Segment(opening + ids, stem, types=types)
        return Segment(opening + ids, stem, [*range(len(opening)), *range(stem.end, stem.end + len(ids))], types)

    def second_types(self, ids: list[int]) -> list[int] | None:
        return [self.template.second_type] * len(ids) if self.template.second_type else None


class Hypotheses(PairLayout):
    """One root for each option: the state as the premise, and the question with that option as the hypothesis."""

    def arrange(self, request: Request, read: Reader) -> Encoding:
        state = read.state(render(request.state))
        asked = [
            [text if text is None else read(text, question) for text in self.hypotheses(question)]
            for question in request.questions
        ]
        longest = [self.frame + max(len(ids or ()) for ids in hypotheses) for hypotheses in asked]
        state, dropped = read.fit(state, list(zip(longest, request.questions, strict=True)))

        premise = self.template.opening + state + self.template.middle
        readings = [
            Reading(question.type, None, [None if ids is None else self.row(premise, ids) for ids in hypotheses])
            for question, hypotheses in zip(request.questions, asked, strict=True)
        ]
        return Encoding(readings, [dropped] * len(readings))

    def hypotheses(self, question: Question) -> list[str | None]:
        prompt = render(question.instructions)
        claims = self.option_texts(question)
        if question.type == "noul":  # The instructions state the true side, so they stay out of the false one.
            return [claims[0], None if claims[1] is None else f"{prompt} {claims[1]}".strip()]
        return [f"{prompt} The answer is {claim}.".lstrip() for claim in claims]

    def row(self, premise: list[int], hypothesis: list[int]) -> Span:
        rest = hypothesis + self.template.closing
        types = [0] * len(premise) + [self.template.second_type] * len(rest) if self.template.second_type else None
        return self.pooled(Segment(premise + rest, types=types))

"""The marker family (Laya): one row for a question, and transformer layers that are read at each option's `[MASK]`."""

from __future__ import annotations

from itertools import accumulate, chain

from torch import Tensor, nn
from transformers import PreTrainedModel

from .architectures_openjev import ADAPTERS, adapter_class
from .attention_openjev import TreeAttention
from .backbones_openjev import is_causal
from .configuration_openjev import OpenJevConfig
from .heads_openjev import Head, project, self_attention
from .inputs_openjev import Reads
from .layouts_openjev import USE_TOURNAMENT, Layout, Reader, described, too_long
from .packing_openjev import Encoding, Reading, Segment
from .questions_openjev import QUESTION_TYPES, Question, Request, render
from .tokenization_openjev import OpenJevTokenizer

FRAME = 4  # a row's [CLS] and its three [SEP]
# When a question is over its budget, the options leave this much of it to the prompt, and neither is cut below these.
PROMPT_RESERVE, SHORTEST_PROMPT, SHORTEST_BLOCK = 16, 8, 4
NOUL_SIDES = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}
SHORTEN_QUESTION = f"shorten them or pass truncate=True, or for a wide choice {USE_TOURNAMENT}"


class MarkerLayout(Layout):
    """`[CLS] prompt [SEP] [MASK] option [MASK] option ... [SEP] state [SEP]`. A `[MASK]` and its option are a block.

    Args:
        max_question_tokens: The budget of the prompt and the blocks together. By default, the whole row.
        max_option_tokens: A limit on each option.
        parallel: Whether the blocks share positions and are hidden from each other, so that their order is lost.
    """

    def __init__(
        self,
        config: OpenJevConfig,
        tokenizer: OpenJevTokenizer,
        max_question_tokens: int | None = None,
        max_option_tokens: int | None = None,
        parallel: bool = False,
    ) -> None:
        super().__init__(config, tokenizer)
        backbone = config.text_config
        if parallel and (is_causal(backbone) or adapter_class(backbone) is not ADAPTERS.get(backbone.model_type)):
            raise ValueError(
                f"the parallel layout needs an encoder on the packed path, and {backbone.model_type} is none"
            )
        self.cls, self.sep, self.mask = tokenizer.delimiters()
        self._max_question_tokens = max_question_tokens
        self.max_option_tokens = max_option_tokens
        self.parallel = parallel
        self.order_matters = not parallel

    @property
    def max_question_tokens(self) -> int:
        return self._max_question_tokens or self.config.max_branch_tokens - FRAME

    def arrange(self, request: Request, read: Reader) -> Encoding:
        state = read.state(render(request.state))
        read.count(state[: read.limit])
        readings, dropped = [], []
        for question in request.questions:
            blocks, cut_from_options = self.blocks(question, read)
            prompt, cut_from_prompt = self.prompt(question, sum(map(len, blocks)), read)
            *markers, stop = accumulate(map(len, blocks), initial=len(prompt) + 2)
            need = stop + 2
            if markers[-1] >= read.limit or (need > read.limit and not read.truncate):
                raise too_long(question, f"with its options it has {need:,} tokens", read.limit, USE_TOURNAMENT)
            room = read.room(state, need, question)

            # A list is taken for a conversation, whose end matters most.
            kept = state[max(0, len(state) - room) :] if isinstance(request.state, list | tuple) else state[:room]
            ids = [self.cls, *prompt, self.sep, *chain(*blocks), self.sep, *kept, self.sep][: read.limit]
            row = side_by_side(ids, markers[0], blocks) if self.parallel else Segment(ids)
            readings.append(Reading(question.type, None, [row.span(at, at + 1) for at in markers], row=row))
            dropped.append(cut_from_options + cut_from_prompt + need + len(state) - len(ids))
        return Encoding(readings, dropped)

    def blocks(self, question: Question, read: Reader) -> tuple[list[list[int]], int]:
        """Each option behind its marker, and how many tokens were cut from them."""
        options = [read(f" {text}", question) for text in self.option_texts(question)]
        longest = max(map(len, options))
        if self.max_option_tokens and longest > self.max_option_tokens and not read.truncate:
            remedy = "shorten that option or pass truncate=True"
            raise too_long(question, f"an option has {longest:,} tokens", self.max_option_tokens, remedy)
        blocks = [[self.mask, *ids[: self.max_option_tokens]] for ids in options]

        size, budget = sum(map(len, blocks)), self.max_question_tokens - PROMPT_RESERVE
        if size > budget:
            blocks = [block[: max(SHORTEST_BLOCK, budget // len(blocks))] for block in blocks]
        cut = sum(len(ids) + 1 for ids in options) - sum(map(len, blocks))
        if cut and not read.truncate:
            raise too_long(question, f"its {len(blocks)} options make {size:,} tokens", budget, SHORTEN_QUESTION)
        return blocks, cut

    def prompt(self, question: Question, taken: int, read: Reader) -> tuple[list[int], int]:
        """The prompt within what the blocks have not `taken`, and how many tokens were cut from it."""
        ids = read(f"{question.type} question: {render(question.instructions)}", question)
        room = max(SHORTEST_PROMPT, self.max_question_tokens - taken)
        if len(ids) > room and not read.truncate:
            found = f"its instructions ({len(ids):,}) and options ({taken:,}) make {len(ids) + taken:,} tokens"
            raise too_long(question, found, self.max_question_tokens, SHORTEN_QUESTION)
        return ids[:room], max(0, len(ids) - room)

    @staticmethod
    def option_texts(question: Question) -> list[str]:
        options = zip(question.keys, question.options, strict=True)
        if question.type == "score":
            return [f"level {key}: {render(option.name)}" for key, option in options]
        if question.type == "noul":
            return [f"{key}: {render(option.description) or NOUL_SIDES[key]}" for key, option in options]
        return [described(key, option.description) for key, option in options]


def side_by_side(ids: list[int], start: int, blocks: list[list[int]]) -> Segment:
    """The row with every block in a lane of its own, counting positions from `start`."""
    positions, lanes = list(range(start)), [0] * start
    for lane, block in enumerate(blocks, 1):
        positions += range(start, start + len(block))
        lanes += [lane] * len(block)
    after, rest = start + max(map(len, blocks)), len(ids) - len(lanes)
    positions += range(after, after + rest)
    lanes += [0] * rest
    return Segment(ids, positions=positions[: len(ids)], lanes=lanes[: len(ids)])


class MarkerLayer(nn.Module):
    """`nn.TransformerEncoderLayer` with `norm_first`, on packed rows."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(width, max(1, width // 64), dropout)
        self.linear1, self.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, attention: TreeAttention, wanted: Tensor | None = None) -> Tensor:
        """The output at all tokens, or at the `wanted` ones, in which case the others give only keys and values."""
        normed, module = self.norm1(x), self.self_attn
        if wanted is None:
            update = self_attention(module, normed, attention)
        else:
            query, key, value = project(module, normed[wanted], normed)
            query = query.new_zeros(key.shape).index_copy(0, wanted, query)
            mixed = attention(query, key, value, dropout=module.dropout * self.training)
            x, update = x[wanted], module.out_proj(mixed[wanted].flatten(1))
        x = x + self.dropout(update)
        return x + self.dropout(self.linear2(self.dropout(self.linear1(self.norm2(x)).relu())))


class MarkerHead(Head):
    """Adds the question's type to every token, runs `layers` over the row, and scores each marker."""

    def __init__(self, config: OpenJevConfig, layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        width = config.hidden_size
        self.type_emb = nn.Embedding(len(QUESTION_TYPES), width)
        nn.init.normal_(self.type_emb.weight, std=0.02)
        self.layers = nn.ModuleList(MarkerLayer(width, dropout) for _ in range(layers))
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, hidden: Tensor, reads: Reads, backbone: PreTrainedModel) -> Tensor:
        x, markers = hidden + self.type_emb(reads.extra.types), reads.options.rows
        attention = TreeAttention(reads.extra.tree)
        layers = list(self.layers)
        for layer in layers[:-1]:
            x = layer(x, attention)
        return self.scorer(layers[-1](x, attention, markers) if layers else x[markers])[:, 0]

"""What it costs to choose a draft in a long context."""

from functools import partial
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from qmlxd.core.tokens import NO_TOKENS
from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.scheduler.spec_decode.budget import DraftRequest, propose_drafts
from qmlxd.scheduler.spec_decode.proposer import DraftLimits, Proposer
from tools.bench.rows import Row, alternate, timed


def choosing(options):
    """The reply is new text from the same source as the prompt, so short matches are many and long ones few."""
    tokenizer = Tokenizer.from_file(str(options.model / "tokenizer.json"))
    text = np.array(tokenizer.encode("".join(topics.values())).ids, np.uint32)
    reply = text[-2000:]
    costs = LatencyProfile(0.02, [PassCost(rows, 0.02 + rows / 1000, 0) for rows in (1, 8, 32)], None)
    model_info = SimpleNamespace(window=None, plan=SimpleNamespace(fits_mtp=lambda position: False))
    ahead = DraftLimits([], 10_000)
    index_seconds = {130_000: [], 13_000: []}

    def seconds_a_choice(length):
        tokens = np.concatenate([np.resize(text[: -len(reply)], length), reply])
        proposer = Proposer(costs, model_info, length, NO_TOKENS)
        index_seconds[length].append(timed(lambda: proposer.follow(tokens[: length + 1])))
        ends = range(length + 2, len(tokens))
        return timed(lambda: [propose_drafts([DraftRequest(proposer, tokens[:end], ahead)]) for end in ends]) / len(
            ends
        )

    results = alternate(3 * options.runs, *(partial(seconds_a_choice, length) for length in index_seconds))
    yield Row("Choosing a draft at 130k", "At 13k", "s", *results, 1.5)
    yield Row("Indexing a prompt of 130k, once a reply", "Of 13k", "s", *index_seconds.values())

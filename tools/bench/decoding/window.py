"""`--attention-window`: what it gains in speed, and what it changes."""

import sys
from functools import partial
from pydoc_data.topics import topics

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import TokenConstraint
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from qmlxd.engine.protocol import ForwardItem, SampleItem, only
from qmlxd.settings.settings import Settings
from tools.bench.rows import Row, alternate
from tools.bench.serving import NO_DRAFTS, decode_rate, ours
from tools.replay import user

WINDOW = 4096
PROMPT_TOKENS = 7600  # SmolLM2 is trained for 8,192
COMPARED_TOKENS = 300


def window(options):
    with (
        ours(options, None, *NO_DRAFTS, "--attention-window", WINDOW) as windowed,
        ours(options, None, *NO_DRAFTS) as full,
    ):
        messages = [user(full.prose(32_000) + " Write a long story. CUE_LONG")]
        results = alternate(options.runs, *(partial(decode_rate, client, messages, 200) for client in (windowed, full)))
    yield Row(f"Decode at 32k through a window of {WINDOW:,}", "Full attention", "tok/s", *results)

    tokens = load_tokenizer_bundle(options.real_model).tokenizer.encode("".join(topics.values())[:100_000])
    seen, whole = (likeliest_tokens(options.real_model, size, tokens) for size in (WINDOW, 0))
    same = sum(one == other for one, other in zip(seen, whole, strict=True))
    print(f"after {PROMPT_TOKENS:,} tokens, {same} of {len(whole)} top tokens agree", file=sys.stderr)
    yield Row("Top tokens that such a window leaves as they are", "Compared", "tokens", [same], [len(whole)])


def likeliest_tokens(model, size, tokens):
    """At each position of a real text after the prompt, which is fed as if it were the reply."""
    engine = MlxEngine(model, Settings(attention_window=size, speculation="off"))
    engine.load()
    cache = engine.new_cache()
    for start in range(0, PROMPT_TOKENS, 256):
        engine.prefill(cache, tokens[start : min(start + 256, PROMPT_TOKENS)], PROMPT_TOKENS, logits=False)
    engine.start_sampling(cache, Sampling(temperature=0), None, [])
    likeliest = []
    for token in tokens[PROMPT_TOKENS : PROMPT_TOKENS + COMPARED_TOKENS]:
        only(engine.forward([ForwardItem(cache, token)]))
        likeliest.append(only(engine.sample([SampleItem(cache, TokenConstraint())])).token)
    engine.unload()
    return likeliest

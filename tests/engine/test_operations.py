"""What a token and a verified draft cost, in graph operations and in waits for the device."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import TokenConstraint
from qmlxd.engine.engine import MlxEngine
from qmlxd.settings.settings import Settings
from tests.support.engine.counting import counted
from tests.support.engine.decoding import forward_one, sample_one

PROMPT = list(range(100, 120))
NUM_DRAFT_TOKENS = 7
FREE = TokenConstraint()
GREEDY = Sampling(temperature=0)
FEW_TOKENS = dict.fromkeys(range(200, 204), 500.0)  # so that they repeat, and the penalties decide
SAMPLINGS = {
    "greedy": GREEDY,
    "top_k": Sampling(temperature=30, top_k=20, top_p=0.9, seed=1),
    "every token": Sampling(temperature=30, min_p=0.01, seed=2),
    "presence": Sampling(temperature=1, seed=3, logit_bias=FEW_TOKENS, presence_penalty=2),
    "frequency": Sampling(temperature=0, logit_bias=FEW_TOKENS, frequency_penalty=2, repetition_penalty=1.01),
}


@pytest.fixture(scope="module")
def engine(full_model):
    engine = MlxEngine(full_model, Settings())
    engine.load()
    yield engine
    engine.unload()


def begin(engine, sampling):
    """A cache whose reply has its first token, and that token."""
    cache = engine.new_cache()
    engine.prefill(cache, PROMPT, len(PROMPT), logits=True)
    engine.start_sampling(cache, sampling, 3, [])
    return cache, sample_one(engine, cache, FREE, feed=False).token


def decode_plainly(engine, sampling, constraints):
    cache, token = begin(engine, sampling)
    forward_one(engine, cache, token, [], 0)
    return [sample_one(engine, cache, constraint, feed=True) for constraint in constraints]


def count_verifying(engine, sampling, constraints):
    """Verify a draft of what plain decoding says under these constraints, check the samples, and return the counts."""
    plain = decode_plainly(engine, sampling, constraints)
    cache, token = begin(engine, sampling)
    with counted() as counts:
        forward_one(engine, cache, token, [sample.token for sample in plain[:-1]], 0)
        drafted = [sample_one(engine, cache, constraint, feed=False) for constraint in constraints]
    assert [sample.drafted for sample in drafted] == [True] * (len(plain) - 1) + [False]
    for ours, expected in zip(drafted, plain, strict=True):
        assert (ours.token, ours.swapped) == (expected.token, expected.swapped)
        assert ours.logprob == pytest.approx(expected.logprob, abs=1e-3)
        assert dict(ours.top) == pytest.approx(dict(expected.top), abs=1e-3)
    return counts


def test_a_plain_token_takes_one_sync_and_fewer_operations_than_mlx_lms_forward_pass(engine, full_model):
    cache, token = begin(engine, GREEDY)
    engine.start_sampling(cache, GREEDY, None, [token])
    forward_one(engine, cache, token, [], 0)
    with counted() as ours:
        sample_one(engine, cache, FREE, feed=True)
    model, _ = load_model(full_model)
    layers = make_prompt_cache(model)
    mx.eval(model(mx.array([PROMPT]), cache=layers))
    with counted() as theirs:
        mx.eval(model(mx.array([[token]]), cache=layers))
    assert ours.syncs == 1
    assert (ours.matmuls, theirs.matmuls) == (35, 54)
    assert ours.operations.total() <= 0.83 * theirs.operations.total()


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_an_unconstrained_draft_takes_one_sync(engine, sampling):
    assert count_verifying(engine, sampling, [FREE] * (NUM_DRAFT_TOKENS + 1)).syncs == 1


def test_a_draft_is_sampled_in_the_operations_of_a_shorter_one(engine):
    short, long = (count_verifying(engine, SAMPLINGS["top_k"], [FREE] * length) for length in (8, 24))
    assert short.operations.total() == long.operations.total()


def test_only_a_constraint_that_affects_a_row_costs_another_sync(engine):
    sampling = SAMPLINGS["top_k"]
    tokens = [sample.token for sample in decode_plainly(engine, sampling, [FREE] * 3)]
    only_token_5 = bytes([1 << 5]).ljust(engine.describe().vocab_size // 8, b"\0")

    def syncs(*third_on):
        return count_verifying(engine, sampling, [FREE, FREE, *third_on, FREE, FREE]).syncs

    assert syncs(*(TokenConstraint(unwanted=frozenset([0]), instead=token) for token in (5, 6))) == 1
    assert syncs(TokenConstraint(unwanted=frozenset([tokens[2]]), instead=5)) == 2
    assert syncs(TokenConstraint(forced=5)) == 2
    assert syncs(TokenConstraint(mask=only_token_5)) == 2
    assert syncs(*[TokenConstraint(banned=frozenset([tokens[2]]))] * 3) == 3  # as the ban begins, and as it ends

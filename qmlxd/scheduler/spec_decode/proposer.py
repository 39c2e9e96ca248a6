"""One job's sources of drafts: forced text, n-gram lookup and the model's MTP module. `budget.py` chooses among them.

Drafts go by the job's own tokens and the latency profile that the job began with, never by a clock. Drafts of other
lengths round differently, so this is what lets a greedy or seeded reply be repeated. A preemption, a new profile or
another job in the pass can still change the lengths, and so can a restore, after which the MTP module has seen less.
"""

from typing import NamedTuple

from qmlxd.core.events import Predicted
from qmlxd.core.monitoring.progress import DraftSource
from qmlxd.core.tokens import Tokens
from qmlxd.engine.protocol import LatencyProfile, ModelInfo
from qmlxd.scheduler.spec_decode.acceptance import MTPAcceptance
from qmlxd.scheduler.spec_decode.cost_model import RowCosts
from qmlxd.scheduler.spec_decode.lookup import PromptLookup
from qmlxd.scheduler.spec_decode.sources import JumpForwardProposer, NgramProposer, PredictedOutputProposer, Proposal

_REPRICE_TOKENS = 256  # how often the costs follow the growing context
# An MTP module whose drafts do not seem to pay is still explored, while that has lost no more than these two.
_MAX_EXPLORE_TOKENS = 2.0
_EXPLORE_SHARE = 0.01  # of the reply's time


class Draft(NamedTuple):
    source: DraftSource
    tokens: list[int]
    mtp_depth: int = 0  # in place of `tokens`: how many the MTP module is to make
    token_cost: float = 0  # what each of those costs, in the tokens that plain passes give in the same time


NO_DRAFT = Draft("lookup", [])


class DraftLimits(NamedTuple):
    """What the reply knows of its next tokens."""

    forced: list[int]
    max_tokens: int  # that it may still have


class Proposer:
    """Proposes one job's drafts, and learns from their outcomes. `tokens` are always all of the job's."""

    def __init__(self, profile: LatencyProfile, model_info: ModelInfo, prompt_length: int, prediction: Tokens) -> None:
        self._prediction = PredictedOutputProposer(prediction) if len(prediction) else None
        prompt_lookup = NgramProposer(PromptLookup())
        self._lookups = [prompt_lookup, self._prediction] if self._prediction else [prompt_lookup]
        self._jump_forward = JumpForwardProposer()
        self._sources: list[NgramProposer | JumpForwardProposer] = [*self._lookups, self._jump_forward]
        self.costs = RowCosts(profile)
        self.context = 0  # the tokens that its passes attend to, roughly
        self.mtp_seconds = profile.mtp_seconds or 0
        self._has_mtp = profile.mtp_seconds is not None
        self._model_info = model_info
        self._num_followed = prompt_length
        self._mtp_acceptance = MTPAcceptance()
        self._is_mtp_loaded = False
        self._explore_budget = _MAX_EXPLORE_TOKENS
        self._reprice_at = 0

    def follow(self, tokens: Tokens) -> None:
        """Take in the job's newest tokens. It is put off until they matter, so no first token waits for an index."""
        num_tokens = len(tokens)
        for length in range(self._num_followed + 1, num_tokens + 1):
            for source in self._sources:
                source.follow(tokens[:length])
            self._explore_budget = min(self._explore_budget + _EXPLORE_SHARE, _MAX_EXPLORE_TOKENS)
        self._num_followed = num_tokens
        if num_tokens >= self._reprice_at:
            self.context = min(num_tokens, self._model_info.window or num_tokens)
            self._is_mtp_loaded = self._has_mtp and self._model_info.plan.fits_mtp(num_tokens)
            self._reprice_at = num_tokens + _REPRICE_TOKENS

    def proposals(self, limits: DraftLimits, max_tokens: int) -> list[Proposal]:
        """List what each source but the MTP module expects after the tokens that were followed."""
        self._jump_forward.expect(limits.forced)
        proposals = [source.propose(max_tokens) for source in self._sources]
        return [proposal for proposal in proposals if proposal.tokens]

    def mtp_acceptance_rates(self, max_tokens: int) -> list[float]:
        """Estimate each token of an MTP draft. There are none if the module cannot be used."""
        return self._mtp_acceptance.by_depth[: max(max_tokens, 0)] if self._is_mtp_loaded else []

    @property
    def may_explore(self) -> bool:
        """Whether it may try MTP drafts that do not seem to pay."""
        return self._explore_budget > 0

    def update(self, draft: Draft, num_draft_tokens: int, num_accepted: int) -> None:
        """Learn from a verified MTP draft. The other sources learn from every token, in `follow`."""
        if draft.source != "mtp" or not num_draft_tokens:
            return
        self._mtp_acceptance.update(num_draft_tokens, num_accepted)
        tokens_gained = num_accepted - num_draft_tokens * draft.token_cost
        self._explore_budget = min(self._explore_budget + tokens_gained, _MAX_EXPLORE_TOKENS)

    def count_predicted(self, tokens: Tokens) -> Predicted:
        """Count the accepted and rejected tokens of the client's prediction."""
        if self._prediction is None:
            return Predicted()
        self.follow(tokens)
        return self._prediction.counts()

    def free_indexes(self) -> None:
        """Free the n-gram indexes, when the job leaves the device."""
        for source in self._lookups:
            source.lookup.free_index()

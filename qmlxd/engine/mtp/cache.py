"""One sequence's KV in the MTP module, and the drafts that are made from it. Runs on the engine's thread.

The entry at a position is made from the model's hidden state there and the token after it. Every forward pass is
recorded, so the entries cover what the cache has computed since it was last emptied or restored, over any number of
turns. No checkpoint holds them. When they outgrow their memory, the oldest go.
"""

from collections.abc import Sequence

import mlx.core as mx

from qmlxd.core.images import ImageSpan
from qmlxd.engine.architecture import ForwardInput, MTPInput
from qmlxd.engine.memory.plan import GROWTH_TOKENS
from qmlxd.engine.mtp.loader import MTPLoader
from qmlxd.engine.sampler import Sampler

_MAX_PENDING_TOKENS = 64  # steps that do without the module leave their entries to be made this many at a time


class MTPCache:
    """Follows one sequence's forward passes. It holds nothing until `limit` gives it room."""

    def __init__(self, loader: MTPLoader) -> None:
        self._loader = loader
        self._architecture = loader.architecture
        self._images: Sequence[ImageSpan] = ()
        self._clear()

    def _clear(self) -> None:
        self.max_tokens = 0
        self.kv = self._architecture.make_cache()
        self._position = 0  # of the next entry
        self._hidden: list[mx.array] = []  # from that position on
        self._tokens: list[mx.array] = []  # the one after each hidden state but the last
        self._num_pending = 0  # hidden states

    def arrays(self) -> list[mx.array]:
        return [array for array in (*self.kv.state, *self._hidden) if isinstance(array, mx.array)]

    def limit(self, max_tokens: int) -> None:
        """Hold at most this many entries from now on. With 0, free everything and stop following."""
        if not max_tokens:
            self._clear()
            return
        self.max_tokens = max_tokens
        if self.kv.keys is not None and self.kv.keys.shape[2] > max_tokens:
            self._resize(num_new=0)
            mx.eval(self.arrays())

    def record(self, inputs: ForwardInput, hidden: mx.array) -> None:
        """Follow a forward pass. A prefill chunk's entries are traced at once, and are evaluated with `arrays`."""
        if self._num_pending > (1 if inputs.is_prefill else _MAX_PENDING_TOKENS):
            self._catch_up()
            mx.async_eval(self.arrays())
        if not self.max_tokens:  # the module's files have gone
            return
        self._images = inputs.images
        tokens = inputs.tokens
        embeddings = inputs.embeddings
        if not self._hidden:  # the first token's entry has been made for a draft, or its hidden state is unknown
            self._position = inputs.position
            tokens = tokens[1:]
            embeddings = None if embeddings is None else embeddings[:, 1:]
        self._hidden.append(hidden)
        self._num_pending += inputs.tokens.size
        if tokens.size:
            self._tokens.append(tokens)
            if inputs.is_prefill:
                self._catch_up(embeddings)

    def trim(self, num_tokens: int) -> None:
        """Forget the last tokens of the pass that was just recorded, which keeps at least one."""
        if self._hidden:
            self._hidden[-1] = self._hidden[-1][:, :-num_tokens]
            self._tokens[-1] = self._tokens[-1][:-num_tokens]
            self._num_pending -= num_tokens

    def propose(self, token: int, depth: int, sampler: Sampler) -> list[mx.array]:
        """Draft `depth` tokens after `token`, which must be fed next. None come straight after a restore."""
        self._catch_up()
        module = self._loader.load() if self._hidden else None
        if module is None:
            return []
        hidden = self._hidden.pop()
        self._num_pending = 0
        self._reserve(depth)
        tokens = mx.array([token], mx.uint32)
        drafted = []
        for ahead in range(depth):
            inputs = MTPInput(self._architecture.embed(tokens), hidden, self._position + ahead, self._images)
            logits, hidden = self._architecture.forward(module, inputs, self.kv)
            tokens = sampler.sample_draft(logits, ahead).reshape(1)
            mx.async_eval(tokens)  # the device works on it while the next graph is made
            drafted.append(tokens)
        # The KV now holds the module's own drafts. Those that are accepted come again, with the model's hidden states.
        self.kv.trim(depth - 1)
        return drafted

    def _catch_up(self, embeddings: mx.array | None = None) -> None:
        """Make the entry of each hidden state whose next token is known. `embeddings` replace those tokens' own.

        The module's outputs are dropped, so MLX computes only its keys and values: no attention, MLP or logits.
        """
        if self._num_pending < 2:
            return
        module = self._loader.load()
        if module is None:
            self._clear()
            return
        num_new = self._num_pending - 1
        hidden = mx.concatenate(self._hidden, axis=1)
        if embeddings is None:
            embeddings = self._architecture.embed(mx.concatenate(self._tokens))
        self._reserve(num_new)
        self._architecture.forward(module, MTPInput(embeddings, hidden[:, :-1], self._position, self._images), self.kv)
        self._position += num_new
        self._hidden = [mx.contiguous(hidden[:, -1:])]  # a slice would keep a whole chunk alive
        self._tokens = []
        self._num_pending = 1

    def _reserve(self, num_new: int) -> None:
        """Make room for new entries. Left to itself, KVCache would copy its buffers every 256 tokens."""
        if self.kv.keys is not None and self.kv.offset + num_new > self.kv.keys.shape[2]:
            self._resize(num_new)

    def _resize(self, num_new: int) -> None:
        """Replace the KV buffers by ones with room to spare. At the limit, a quarter of the entries make way."""
        kv = self.kv
        if kv.offset + num_new > self.max_tokens:
            num_kept = self.max_tokens - max(num_new, self.max_tokens // 4)
            self._architecture.drop_oldest(kv, kv.offset - num_kept)
        num_free = min(num_new + GROWTH_TOKENS, self.max_tokens - kv.offset)
        padding = [(0, 0), (0, 0), (0, num_free), (0, 0)]
        kv.keys = mx.pad(kv.keys[:, :, : kv.offset], padding)
        kv.values = mx.pad(kv.values[:, :, : kv.offset], padding)

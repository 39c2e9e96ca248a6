"""The sizes of a model that a memory plan is made from. Pure; `dims.py` reads them off a model."""

from dataclasses import dataclass

_MAX_UNFUSED_ROWS = 8  # a pass this short, such as a draft's, may find no fused kernel


@dataclass(frozen=True)
class AttentionMemory:
    """What attention allocates during a forward pass. By default that is one matrix of scores."""

    num_score_matrices: int = 1  # of [heads, chunk, context]; a fused kernel builds none
    index_pair_bytes: int = 0  # sparse attention's index scores, for one query and one token of the context
    expanded_token_bytes: int = 0  # a latent cache's keys and values, for one token of the context
    query_bytes: int = 0  # what each query adds to the sliding windows, and the rows that it gathers
    is_sliced: bool = False  # it takes a chunk's queries a slice at a time


@dataclass(frozen=True)
class ModelDims:
    """The sizes of a model that its memory depends on."""

    weight_bytes: int
    token_bytes: int  # KV of one token, in memory
    state_bytes: int
    num_kv_layers: int
    num_query_heads: int
    score_itemsize: int  # bytes of one attention score
    trained_context: int
    window_bytes: int = 0  # the part of the state that is sliding windows
    attention: AttentionMemory = AttentionMemory()
    # Cut the context so that a prefill chunk always fits, with its index scores and expanded latents. It is off for
    # mlx-lm's models, whose stored conversations may be longer than that: their chunks shrink to single tokens instead.
    always_chunks: bool = False
    activation_token_bytes: int = 0  # what one layer allocates for each token of a chunk, if that is known
    vocab_size: int = 0
    window_token_bytes: int = 0  # what each token of a chunk adds to the sliding windows, until the next pass

    @property
    def held_state_bytes(self) -> int:
        """The state on the device. A recurrent one exists three times around a draft, and a window is updated."""
        return 3 * (self.state_bytes - self.window_bytes) + self.window_bytes

    @property
    def growing_token_bytes(self) -> float:
        """The KV of one token while the buffers grow, when one layer exists twice."""
        return self.token_bytes * (1 + 1 / max(self.num_kv_layers, 1))

    @property
    def token_pair_bytes(self) -> int:
        """The attention scores of one token against one other."""
        return self.num_query_heads * self.score_itemsize

    def attention_bytes(self, chunk: int, context: int) -> int:
        """What attention allocates for `chunk` queries over `context` tokens."""
        attention = self.attention
        num_score_rows = chunk * attention.num_score_matrices or min(chunk, _MAX_UNFUSED_ROWS)
        expanded = attention.expanded_token_bytes if chunk > 1 else 0
        token_bytes = num_score_rows * self.token_pair_bytes + chunk * attention.index_pair_bytes + expanded
        return context * token_bytes + chunk * attention.query_bytes

    def largest_matrix_bytes(self, chunk: int, context: int) -> int:
        """The largest matrix of scores in a pass. A fused kernel takes as long as if it built one."""
        attention = self.attention
        is_sparse = attention.index_pair_bytes and not attention.num_score_matrices
        return chunk * context * max(attention.index_pair_bytes, 0 if is_sparse else self.token_pair_bytes)

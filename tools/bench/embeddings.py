"""Embedding 1,000 texts through the daemon, against mlx-vlm's own call in this process."""

import random

import mlx.core as mx
import numpy as np
import openai
from transformers import AutoTokenizer

from qmlxd.models.locate import locate
from tools.bench.rows import Row, alternate, timed
from tools.process import Daemon
from tools.replay import WORDS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NUM_TEXTS = 1000
BATCH_SIZE = 32  # sentence-transformers' default


def embeddings(options):
    """mlx-vlm gets the texts in sorted batches, which is its best case. Its server would take them one at a time."""
    try:
        from mlx_vlm.embedding_loader import load_embedding_model
    except ImportError as error:
        raise RuntimeError("the extra qmlxd[vlm] is not installed") from error
    folder = locate(MODEL)
    model, tokenizer = load_embedding_model(folder), AutoTokenizer.from_pretrained(folder)
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(3, 30))) for _ in range(NUM_TEXTS)]

    def theirs(texts):
        vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
        order = np.argsort([len(text) for text in texts])
        for indices in np.split(order, range(BATCH_SIZE, len(texts), BATCH_SIZE)):
            batch = tokenizer([texts[index] for index in indices], padding=True, return_tensors="np")
            vectors[indices] = model(mx.array(batch.input_ids), mx.array(batch.attention_mask)).text_embeds
        return vectors

    home = options.scratch / "embeddings"
    home.mkdir()
    (home / "config.toml").write_text(f'[models.embedder]\nmodel = "{MODEL}"\n')
    with Daemon(options.model, home) as daemon:
        client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none")

        def ours(texts):
            return np.array([each.embedding for each in client.embeddings.create(model="embedder", input=texts).data])

        assert np.abs(ours(texts[:40]) - theirs(texts[:40])).max() < 1e-3
        seconds = alternate(options.runs, lambda: timed(lambda: ours(texts)), lambda: timed(lambda: theirs(texts)))
    yield Row(f"Embedding {NUM_TEXTS:,} texts over HTTP", f"mlx-vlm, in sorted batches of {BATCH_SIZE}", "s", *seconds)

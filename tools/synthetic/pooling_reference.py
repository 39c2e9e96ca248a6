"""Record the vectors and scores that sentence-transformers gives. It needs that and torch, but not MLX.

    python -m tools.synthetic.pooling_reference [HUB_NAME ...] > tests/data/pooling-reference.json

It records the models of `pooling_models.py`, and any that are named. Each input runs alone, in float32, and is cut
to the model's length. Qwen3's rerankers run in transformers, by the steps of their model card.
"""

import json
import sys
import tempfile

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tools.synthetic import pooling_models

NUM_VALUES = 24  # of each vector, evenly spaced
QUERY = "Where is the Louvre?"
TEXTS = [
    "The Louvre is a museum in Paris.",
    "x",
    "def add(a, b):\n\treturn a + b  # yes",
    " Café, 東京 🙂\r\n",
    "The museum stands on the right bank of the Seine, and no other has more visitors. " * 40,
    "one [SEP] two </s> <pad> three",
]
QWEN_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
FLOAT32 = {"dtype": torch.float32}


def qwen_scores(name, config, is_classifier):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = (AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM).from_pretrained(name)
    start, end = tokenizer.encode(QWEN_START), tokenizer.encode(QWEN_END)
    room = config.max_position_embeddings - len(start) - len(end)
    for text in TEXTS:
        body = f"<Instruct>: {QWEN_INSTRUCTION}\n<Query>: {QUERY}\n<Document>: {text}"
        tokens = start + tokenizer.encode(body)[:room] + end
        logits = model(torch.tensor([tokens])).logits[0]
        if is_classifier:
            yield logits[0].sigmoid()
        else:
            yield logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]


@torch.no_grad()
def record(name):
    config = AutoConfig.from_pretrained(name)
    is_classifier = config.architectures[0].endswith("ForSequenceClassification")
    if config.model_type == "qwen3" and (is_classifier or "Reranker" in name):
        return torch.stack(list(qwen_scores(name, config, is_classifier)))
    if is_classifier:
        model = CrossEncoder(name, model_kwargs=FLOAT32, activation_fn=torch.nn.Sigmoid())
        return model.predict([(QUERY, text) for text in TEXTS], batch_size=1, convert_to_tensor=True)
    vectors = SentenceTransformer(name, model_kwargs=FLOAT32).encode(TEXTS, batch_size=1, convert_to_tensor=True)
    return vectors[:, :: vectors.shape[1] // NUM_VALUES][:, :NUM_VALUES]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sources = {name: str(pooling_models.build(scratch, name)) for name in pooling_models.MODELS}
        sources |= {name: name for name in sys.argv[1:]}
        values = {name: record(source).double().round(decimals=6).tolist() for name, source in sources.items()}
    entries = {"query": QUERY, "texts": TEXTS} | values
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()) + "\n}")

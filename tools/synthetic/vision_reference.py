"""Record transformers' own logprobs for chats with images. It needs torch, and nothing of qmlxd.

python tools/synthetic/vision_reference.py MODEL 70x45,20x130,700x500 > tests/data/vision-reference.json
"""

import base64
import io
import json
import sys

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

STEPS = 4


def made_up(size, random):
    width, height = map(int, size.split("x"))
    return Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8)).resize((width, height), Image.NEAREST)


def as_part(image):
    file = io.BytesIO()
    image.save(file, "PNG", optimize=True)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def record(folder, images):
    model, loading = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    tokenizer = AutoTokenizer.from_pretrained(folder)
    seen = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images=images, return_tensors="pt")) if images else {}
    parts = []
    text = ""
    for image, grid in zip(images, seen.get("image_grid_thw", []), strict=True):
        parts += [{"type": "text", "text": "Look:"}, as_part(image)]
        text += "Look:<|vision_start|>" + "<|image_pad|>" * (int(grid.prod()) // 4) + "<|vision_end|>"
    question = "What is shown?"
    chat = [{"role": "user", "content": text + question}]
    tokens = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    case = {"messages": messages, "prompt_tokens": len(tokens), "top_logprobs": []}
    for _ in range(STEPS):
        row = torch.tensor([tokens])
        with torch.no_grad():
            output = model(input_ids=row, mm_token_type_ids=(row == model.config.image_token_id).int(), **seen)
        logprobs = output.logits[0, -1].log_softmax(-1)
        case["top_logprobs"].append([round(value, 6) for value in logprobs.topk(5).values.tolist()])
        tokens.append(int(logprobs.argmax()))
    return case


if __name__ == "__main__":
    folder, sizes = sys.argv[1:]
    random = np.random.default_rng(0)
    images = [made_up(size, random) for size in sizes.split(",")]
    cases = [json.dumps(record(folder, images[:count])) for count in range(len(images) + 1)]
    print("[\n" + ",\n".join(cases) + "\n]")

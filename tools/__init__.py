"""Development tools. Run each with `python -m tools.NAME` from the root of the checkout.

Each one's docstring gives its method and arguments.

- `bench` measures what `qmlxctl bench` cannot, and `bench.against` compares two checkouts.
- `scripted_model`, `parrot_model`, `family_models`, `vlm_models` and `random_vision_model` write tiny models, `pdfs`
  writes documents, and `vision_reference` records transformers' logprobs.
- `pooling_models` writes tiny models that embed and rerank, and `pooling_reference` records their right results.
- `replay`, `recordings` and `real_clients` play synthetic agents, recorded requests and the real agents, and
  `library_clients` runs OpenAI's SDK, LangChain and LiteLLM against the small models.
- `soak`, `fuzz_schemas` and `sdk_fields` test kills under load, random schemas and the SDKs' fields.
- `simulate`, `precision`, `changed_lines` and `priming` score eviction, low-precision KV, update messages and the MTP
  module's cost.
- `smoke` takes any model through a tool loop, a restart and the benchmark, and `release` builds and checks a release.
- `draw_top` and `draw_page` draw the manual's pictures.
"""

import qmlxd.engine  # noqa: F401 - it chooses the BLAS, before anything imports MLX

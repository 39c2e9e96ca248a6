"""Development tools. Run each with `python -m tools.NAME` from the root of the checkout.

Each one's docstring gives its method and arguments.

- `bench` measures what `qmlxctl bench` cannot, and `bench.against` compares two checkouts.
- `scripted_model` writes the tiny model that most tests serve, and `synthetic/` has the writers of other models and
  of documents.
- `replay`, `recordings` and `real_clients` play synthetic agents, recorded requests and the real agents.
- `soak` tests kills under load, and `checks/` tests random schemas, the SDKs' fields, LangChain and LiteLLM.
- `simulate`, `precision`, `changed_lines` and `priming` score eviction, low-precision KV, update messages and the MTP
  module's cost.
- `smoke` takes any model through a tool loop, a restart and the benchmark, and `release` builds and checks a release.
- `pictures/` draws the manual's pictures.
"""

import qmlxd.engine  # noqa: F401 - it chooses the BLAS, before anything imports MLX

"""What the fork server does once for all of its processes."""

import gc
import importlib

from tests.support import ring

MODULES = [
    "qmlxd.cli", "qmlxd.ctl.main", "qmlxd.engine.engine", "qmlxd.engine.loading.tokenizer", "qmlxd.daemon.main",
    "qmlxd.cluster.start", "anyio._backends._asyncio", "numpy.random", "rich.table", "typer._adapters",
    "mlx_lm.models.qwen3_5_moe", "transformers.models.qwen3_5.configuration_qwen3_5",
    "transformers.models.qwen3_5.tokenization_qwen3_5",
]  # fmt: skip

for module in MODULES:
    importlib.import_module(module)
ring.install()
gc.freeze()  # or each child's collector would copy these pages

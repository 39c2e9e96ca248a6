"""What the fork server does once for all of its processes."""

import gc
import importlib

from transformers.utils.chat_template_utils import _compile_jinja_template

from qmlxd.core.units import MiB
from qmlxd.ctl.doctor import checks
from qmlxd.models.libraries import find_library
from tests.support import scripted
from tests.support.processes import ring

MODULES = [
    "qmlxd.cli", "qmlxd.ctl.main", "qmlxd.engine.engine", "qmlxd.engine.loading.tokenizer", "qmlxd.daemon.main",
    "qmlxd.daemon.admin.probes", "qmlxd.cluster.start", "anyio._backends._asyncio", "encodings.idna", "jinja2.debug",
    "numpy.random", "typer._adapters", "mlx_lm.models.qwen3_5_moe", "mlx_lm.tool_parsers.qwen3_coder",
    "transformers.models.qwen3_5.configuration_qwen3_5", "transformers.models.qwen3_5.tokenization_qwen3_5",
    "rich.table", "tomlkit",
]  # fmt: skip

for module in MODULES:
    importlib.import_module(module)
# Each keeps its result.
_compile_jinja_template(scripted.TEMPLATE.read_text())
find_library({"model_type": "qwen3_5"})
checks._SPEED_TEST_BYTES = 8 * MiB  # a qmlxctl that starts afresh writes the whole amount
ring.install()
gc.freeze()  # or each child's collector would copy these pages

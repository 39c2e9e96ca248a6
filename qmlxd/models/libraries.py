"""Says which library has a model's architecture, from its config alone. It reads their files, and imports neither."""

import ast
import shlex
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json

Library = Literal["mlx_lm", "mlx_vlm"]
VLM_REQUIREMENT = "mlx-vlm>=0.8.6,<0.9"  # as the extra has it
_CLONE = Path(__file__).parents[2]


def find_library(config: Json) -> Library:
    """Return the library that loads this model: mlx-lm wherever it can. Raises UserError if no installed one does."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or not model_type:
        raise UserError("its config.json names no `model_type`")
    if config.get("model_file") is not None:
        raise UserError("its architecture is in the repository's own code (`model_file`), which qmlxd never runs")
    if _mlx_lm_has(model_type, config.get("architectures")):
        return "mlx_lm"
    vlm = _package_folder("mlx_vlm")
    if vlm and _mlx_vlm_has(vlm, model_type):
        return "mlx_vlm"
    name = f"{model_type!r:.60}"
    if vlm is None:
        raise UserError(f"mlx-lm has no architecture {name}; it may be in {how_to_install_vlm()}")
    raise UserError(f"neither mlx-lm nor mlx-vlm has a language model of the architecture {name}")


def how_to_install_vlm() -> str:
    """Name the extra, with a command that adds it to the environment that runs this.

    The command asks for mlx-vlm itself, since no registry has qmlxd.
    """
    own_uv = _CLONE / ".uv/bin/uv"  # where the Makefile puts it
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:
        uv = shutil.which("uv") or (str(own_uv) if own_uv.exists() else "uv")
        installer = [uv, "pip", "install", "--python", sys.executable]
    return f"mlx-vlm, the extra qmlxd[vlm]; install it with: {shlex.join([*installer, VLM_REQUIREMENT])}"


def _mlx_lm_has(model_type: str, architectures: Any) -> bool:
    folder = _package_folder("mlx_lm")
    if folder is None:
        return False
    tables = _remappings(folder)
    names = architectures if isinstance(architectures, list) else [architectures]
    if any((model_type, str(name)) in tables.get("MODEL_ARCHITECTURE_REMAPPING", {}) for name in names):
        return True
    module = tables["MODEL_REMAPPING"].get(model_type, model_type)
    return module in _model_modules(folder)


def _mlx_vlm_has(folder: Path, model_type: str) -> bool:
    """Whether mlx-vlm has a language model of this type. It has detectors, encoders and image generators too."""
    name = _remappings(folder)["MODEL_REMAPPING"].get(model_type.lower(), model_type.lower())
    if name not in _model_modules(folder):
        return False
    return any(b"LanguageModel" in file.read_bytes() for file in (folder / "models" / name).glob("*.py"))


def _package_folder(name: str) -> Path | None:
    try:
        spec = find_spec(name)
    except ImportError:
        return None
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "models").is_dir() else None


@cache
def _model_modules(folder: Path) -> set[str]:
    """Name the modules and packages in a library's `models`."""
    return {path.stem for path in (folder / "models").iterdir()}


@cache
def _remappings(folder: Path) -> dict[str, dict[Any, str]]:
    """Read the tables by which a library serves one `model_type` with another's code."""
    tables = {}
    for statement in ast.parse((folder / "utils.py").read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name.endswith("_REMAPPING"):
                tables[name] = ast.literal_eval(value)
    return tables

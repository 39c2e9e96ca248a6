"""Finds a model's MTP module, and keeps it in memory while there is room. Runs on the engine's thread.

It may be quantised or not. Only its shapes and its vocabulary size can be checked: another model's module of the same
sizes loads, and its drafts are then rejected until it is seldom asked.
"""

import re
from pathlib import Path
from typing import Any

import mlx.core as mx
import structlog

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.units import format_bytes
from qmlxd.engine import device
from qmlxd.engine.architecture import Architecture, MTPArchitecture
from qmlxd.engine.loading.weights import Weights, WeightsError, parameter_bytes, parameters
from qmlxd.engine.memory.plan import MIN_MTP_TOKENS
from qmlxd.models.config import read_json
from qmlxd.models.locate import locate_mtp, mtp_files
from qmlxd.models.mtp import locate_published_mtp
from qmlxd.settings.settings import Settings

log = structlog.get_logger()
_PREFIXED = re.compile(r"(?:.*\.)?mtp\.(.+)")


class NoMTPWeightsError(WeightsError):
    """The folder holds no MTP weights. Most hold none, so this is reported only if the user named it."""


class MTPLoader:
    """Loads a model's MTP module on demand, and offloads it when a long conversation needs the memory."""

    def __init__(self, source: Path, architecture: MTPArchitecture, dtype: mx.Dtype) -> None:
        """Check the weights' shapes, and leave them on disk. `dtype` is the model's. Raises WeightsError."""
        self.architecture = architecture
        self.hidden_dtype = dtype
        self._source = source
        self._dtype = dtype if device.on_gpu() else mx.float32  # BLAS has no half precision
        self._module: Any = None
        self._is_lost = False
        self._has_logged_offload = False
        self.token_bytes = architecture.kv_width * self._dtype.size
        self.nbytes = MIN_MTP_TOKENS * self.token_bytes + parameter_bytes(self._open())

    def load(self) -> Any:
        """Return the module, reading its weights if they are not in memory. Returns None if its files have gone."""
        if self._module is None and not self._is_lost:
            try:
                self._module = self._open()
            except WeightsError as error:
                log.warning(f"the prediction head {error}; serving without it")
                self._is_lost = True
                return None
            mx.eval(parameters(self._module))
        return self._module

    def offload(self, position: int) -> None:
        """Free the weights for a conversation that has reached `position`."""
        if self._module is None:
            return
        self._module = None
        device.release()
        if not self._has_logged_offload:
            self._has_logged_offload = True
            log.info(
                "a long conversation needs the prediction head's memory; it drafts by lookup alone",
                tokens=position,
                head=format_bytes(self.nbytes),
            )

    def _open(self) -> Any:
        try:
            return self._build(_read_weights(self._source))
        except (ValueError, KeyError, OSError, RuntimeError, ZeroDivisionError) as error:
            raise WeightsError(f"cannot be read: {one_line(error):.200}") from error

    def _build(self, weights: Weights) -> Any:
        if not weights:
            raise NoMTPWeightsError("is not there: no file holds `mtp.*` weights")
        self._check_vocabulary()
        return self.architecture.build(weights, self._dtype)

    def _check_vocabulary(self) -> None:
        """Compare vocabulary sizes by the config, since the module has no tensor of that size."""
        config = read_json(self._source / "config.json")
        expected = self.architecture.vocab_size
        size = (config.get("text_config") or config).get("vocab_size", expected)
        if size != expected:
            reason = f"it is for a vocabulary of {size!r:.20}, and the model has {expected}"
            raise WeightsError(f"does not match the model: {reason}")


def find_mtp(
    folder: Path, settings: Settings, architecture: Architecture, dtype: mx.Dtype, warnings: list[str]
) -> MTPLoader | None:
    """Open the MTP module that `mtp_model` names, else the one in the model's folder, else its published one.

    A named module that cannot be used raises UserError. One that was only found is skipped, with a warning.
    Nothing is downloaded.
    """
    if settings.speculation != "auto":
        return None
    mtp_architecture = architecture.mtp_architecture()
    if settings.mtp_model:
        if mtp_architecture is None:
            raise UserError(f"the prediction head {settings.mtp_model} cannot be used: this architecture takes none")
        try:
            return MTPLoader(locate_mtp(settings.mtp_model, download=False), mtp_architecture, dtype)
        except WeightsError as error:
            raise UserError(f"the prediction head {settings.mtp_model} {error}") from error
    if mtp_architecture is None:
        return None
    sources = {"in the model's folder": folder}
    if settings.looks_for_mtp and (published := locate_published_mtp(settings.model)):
        sources[f"in {published}"] = published
    for where, source in sources.items():
        try:
            return MTPLoader(source, mtp_architecture, dtype)
        except NoMTPWeightsError:
            continue
        except WeightsError as error:
            warnings.append(f"the prediction head {where} {error}; serving without it")
    return None


def _read_weights(source: Path) -> Weights:
    """Read the MTP weights lazily, or return {} if there are none. A side file wins over the model's shards."""
    for files in mtp_files(source):
        weights: Weights = {}
        for file in files:
            weights |= mx.load(str(file))  # type: ignore[arg-type]
        selected = _select_mtp_weights(weights)
        if selected:
            return selected
    return {}


def _select_mtp_weights(weights: Weights) -> Weights:
    """Pick the `mtp.*` weights and strip that prefix, which a repository with nothing else may leave out."""
    if "pre_fc_norm_hidden.weight" in weights:
        return weights
    found = {name: _PREFIXED.fullmatch(name) for name in weights}
    return {match[1]: weights[name] for name, match in found.items() if match}

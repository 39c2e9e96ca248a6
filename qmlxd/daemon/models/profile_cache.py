"""Stores latency profiles by model and device. That also keeps a seeded reply's draft lengths over a restart."""

import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from qmlxd.engine.protocol import LatencyProfile, ModelInfo
from qmlxd.util.shared_names import replace_if_ours

_MAX_ENTRIES = 16


class ProfileCache:
    """One model's entry in the file of profiles. A file that cannot be read counts as empty."""

    def __init__(self, file: Path, fingerprint: str, model_info: ModelInfo) -> None:
        self._file = file
        mtp_bytes = model_info.plan.mtp_bytes if model_info.plan.fits_mtp(0) else 0
        self._key = f"{fingerprint}, head of {mtp_bytes} bytes, {model_info.hardware}"

    def read(self) -> LatencyProfile | None:
        """Read the model's profile. This blocks, so keep it off the event loop and the worker's thread."""
        return self._all().get(self._key)

    def write_soon(self, profile: LatencyProfile) -> None:
        """Write the model's profile on a thread that nobody waits for, since the disk may hang."""
        threading.Thread(target=self._write, args=(profile,), name="profile", daemon=True).start()

    def _write(self, profile: LatencyProfile) -> None:
        entries = list((self._all() | {self._key: profile}).items())
        with suppress(OSError):  # without it the next start only begins from the built-in profile
            replace_if_ours(self._file, msgspec.json.encode(dict(entries[-_MAX_ENTRIES:])))

    def _all(self) -> dict[str, LatencyProfile]:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, LatencyProfile])
        except (OSError, ValueError, RecursionError):
            return {}

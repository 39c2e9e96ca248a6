"""Names the published MTP module for each model that has none."""

from collections.abc import Iterator

from msgspec.structs import replace

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import Status
from qmlxd.ctl.doctor import Finding
from qmlxd.models.locate import locate
from qmlxd.models.mtp import missing_mtp
from qmlxd.settings.settings import Settings


def examine(chosen: Settings, status: Status | None) -> Iterator[Finding]:
    """Check the configured models, or those of the running daemon, which may have been given flags."""
    by_name = chosen.by_name()
    if status:
        if status.cluster:
            return
        has_mtp = bool(status.memory and status.memory.head_bytes)
        served = [each for each in status.models if not (has_mtp and each.state == "loaded")]
        by_name = {each.name: replace(by_name.get(each.name, chosen), model=each.model) for each in served}
    default = next((each.name for each in status.models if each.default), None) if status else chosen.model_name
    seen = set()
    for name, settings in by_name.items():
        if settings.model not in seen and settings.looks_for_mtp and (mtp_name := _missing_mtp(settings.model)):
            detail = f"{settings.model} decodes faster with its prediction head, {mtp_name}, which is not downloaded"
            check = "head" if name == default else f"head {name}"
            yield Finding(check, "skip", detail, _advice(mtp_name, settings.downloads_mtp and name == default))
        seen.add(settings.model)


def _missing_mtp(model: str) -> str | None:
    try:
        folder = locate(model, download=False)
    except UserError:  # the model's own check says why
        folder = None
    return missing_mtp(model, folder)


def _advice(mtp_name: str, is_automatic: bool) -> str:
    pull = f"qmlxctl pull {mtp_name}"
    return f"The next start downloads it, or run: {pull}" if is_automatic else f"Run `{pull}`, and restart the daemon."

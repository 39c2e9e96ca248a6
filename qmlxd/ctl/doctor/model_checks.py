"""Checks the models: whether each is here, fits and calls tools, and how exact restores and drafts are."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from qmlxd.core.errors import TransientError, UserError
from qmlxd.core.monitoring.status import ClusterStatus, MemoryPlanStatus, Status
from qmlxd.core.request import Json
from qmlxd.ctl import client
from qmlxd.ctl.doctor import Finding, before_download, fit, pooling, tool_calls
from qmlxd.ctl.doctor.probe import NotKnownError, inspect, unless_refused
from qmlxd.models.downloads.preview import preview
from qmlxd.models.locate import NotDownloadedError, locate, locate_mtp, locate_on_disk, weight_bytes
from qmlxd.models.mtp import is_mtp
from qmlxd.models.names import PoolingModelError
from qmlxd.models.task import task_of
from qmlxd.settings.settings import Settings

_ANOTHER = "Mend that, or set `model` to another folder or hub name."
_REPORT = "Report this with the model's name and the versions of macOS and MLX."
_STILL_LOADING = Finding("model", "skip", "it is still loading", "Run this again when `qmlxctl status` says ready.")


def examine(chosen: Settings, config: str | None, status: Status | None, restore: bool) -> Iterator[Finding]:
    """Check the default model. Without a running daemon's `status`, a short-lived process looks at it."""
    chosen = chosen.by_name()[chosen.model_name]  # a table may take the default's name
    default = next((each for each in status.models if each.default), None) if status else None
    if default and default.error:
        yield Finding("model", "fail", default.error, _ANOTHER)
        return
    if status and not status.memory:
        yield from _while_loading(chosen, config, status)
        return
    if not status and chosen.cluster:
        detail = f"{chosen.model} is split by --cluster {chosen.cluster}, and only running ranks know whether it fits"
        yield Finding("model", "skip", detail, "Run this again once they run.")
        return
    if not status and _mtp_is_missing(chosen):
        detail = f"{chosen.mtp_model} is not downloaded yet, so the model is checked without it"
        yield Finding("head", "skip", detail, "The first start downloads it.")
        chosen = replace(chosen, speculation="lookup")
    try:
        if status and status.memory:
            served = next((each for each in status.models if each.state == "loaded"), default)
            name = served.name if served else status.model
            yield from _ranks(status.cluster, name) if status.cluster else [_fit(status.memory, name)]
            if served and served.tools is not None:
                yield tool_calls.of_served(served.model, served.tools)
            yield _images(status.why_no_images)
        else:
            yield from _of_plan(_plan(chosen, config), chosen.model)
    except NotDownloadedError:
        yield from _before_download(chosen, config)
        yield Finding("restore", "skip", "not checked", "Add --check-restore once the model is downloaded.")
        return
    except NotKnownError as error:
        yield fit.not_known(chosen.model, error)
        return
    except UserError as error:
        yield Finding("model", "fail", str(error), _ANOTHER)
        return
    yield from _restore(chosen, config, status, restore)


def examine_other_models(chosen: Settings, config: str | None, status: Status | None) -> Iterator[Finding]:
    """Check the models of the config's tables. A bad one fails only its own requests, so it is a warning."""
    if status.cluster if status else chosen.cluster:
        return  # it serves one model
    by_name = chosen.by_name()
    others = {each.load_key: name for name, each in reversed(by_name.items())}
    del others[by_name[chosen.model_name].load_key]
    known = {each.name: each for each in status.models} if status else {}
    for name in reversed(others.values()):
        settings = by_name[name]
        try:
            folder = locate(settings.model, download=False)
            if (task := task_of(folder)) != "generate":
                finding = pooling.verdict(folder, task, settings.model, weight_bytes(folder))
                yield finding._replace(check=f"model {name}")
                continue
            plan = _plan(settings, config)
            if name in known and known[name].error:
                raise UserError(known[name].error)
            finding = _fit(msgspec.convert(plan, MemoryPlanStatus), name)
            tools = tool_calls.of_probe(settings.model, plan)
            if finding.status == "ok" and tools.status != "ok":
                finding = tools
        except NotDownloadedError as error:
            finding = Finding("", "warn", str(error), f"Run: qmlxctl pull {name}")
        except NotKnownError as error:
            finding = fit.not_known(name, error)
        except UserError as error:
            finding = Finding("", "warn", str(error), _ANOTHER)
        yield finding._replace(check=f"model {name}", status="ok" if finding.status == "ok" else "warn")


def examine_named(chosen: Settings, config: str | None, pulled_to: str | None, restore: bool) -> Iterator[Finding]:
    """Check one model as if this Mac served it alone, whether or not it is downloaded."""
    model = chosen.model
    chosen = replace(chosen, cluster=None)
    try:
        try:
            folder = locate_on_disk(model, pulled_to)
        except NotDownloadedError:
            with preview(model) as download:
                room = before_download.room_for(download, "`qmlxctl pull`")
                if is_mtp(download.small_files):
                    yield _not_a_model(model)
                else:
                    yield from before_download.examine(download, chosen, config)
            yield room
            return
        if is_mtp(folder):
            yield _not_a_model(model)
            return
        if (task := task_of(folder)) != "generate":
            yield pooling.verdict(folder, task, model, weight_bytes(folder))
            return
        located = replace(chosen, model=str(folder.absolute()))
        plan = unless_refused(inspect("plan", located, config), model)
    except (TransientError, NotKnownError) as error:
        yield fit.not_known(model, error)
        return
    except UserError as error:
        yield Finding("model", "fail", str(error), "Choose another; `qmlxctl models --recommended` lists some.")
        return
    yield from _of_plan(plan, model)
    yield from _restore(located, config, None, restore)


def _not_a_model(name: str) -> Finding:
    return Finding("model", "skip", f"{name} is a prediction head, and not a model", "Check the model that it is for.")


def _plan(chosen: Settings, config: str | None) -> Json:
    """Open a model on this disk. Raises UserError if it is not there, or cannot be loaded."""
    task = task_of(locate(chosen.model, download=False))
    if task != "generate":
        raise PoolingModelError(chosen.model, task)
    return unless_refused(inspect("plan", chosen, config), chosen.model)


def _of_plan(plan: Json, model: str) -> Iterator[Finding]:
    """Turn a probe's answer into findings on the model's fit, its tool calls and its images."""
    yield _fit(msgspec.convert(plan, MemoryPlanStatus), model)
    yield tool_calls.of_probe(model, plan)
    yield _images(plan["why_no_images"])


def _mtp_is_missing(chosen: Settings) -> bool:
    if not chosen.mtp_model or chosen.speculation != "auto":
        return False
    try:
        locate_mtp(chosen.mtp_model, download=False)
    except UserError as error:  # looking at the model will report any other
        return isinstance(error, NotDownloadedError)
    return False


def _while_loading(chosen: Settings, config: str | None, status: Status) -> list[Finding]:
    """Judge a model that the daemon is still fetching. That may take hours, and the verdict is worth most now."""
    if status.model != chosen.model_name:  # it was given flags that we do not know
        return [_STILL_LOADING]
    try:
        locate(chosen.model, download=False)
    except NotDownloadedError:
        return _before_download(chosen, config)
    except UserError:
        pass  # the daemon will say so itself
    return [_STILL_LOADING]


def _before_download(chosen: Settings, config: str | None) -> list[Finding]:
    """Judge a model by its small files and the hub's figures, without downloading its weights."""
    try:
        with preview(chosen.model) as download:
            return [*before_download.examine(download, chosen, config), before_download.room_for(download)]
    except TransientError as error:
        detail = f"{chosen.model} is not downloaded yet, and whether it fits is unknown, because {error}"
        advice = "The first start downloads it. Run this again then, or when the hub answers."
        return [Finding("model", "warn", detail, advice)]
    except UserError as error:
        return [Finding("model", "fail", str(error), _ANOTHER)]


def _fit(plan: MemoryPlanStatus, model: str) -> Finding:
    verdict = fit.verdict(model, plan.planned_bytes, plan.working_set_bytes, plan.context)
    if plan.fits and not plan.checkpoints:
        return Finding("model", "warn", f"{verdict.detail}; its cache type cannot be saved", "Choose another model.")
    return verdict


def _ranks(cluster: ClusterStatus, model: str) -> Iterator[Finding]:
    for rank in cluster.ranks:
        assert rank.plan, "the model has been opened"
        finding = _fit(rank.plan, f"its share of {model}")
        yield finding._replace(check=f"rank {rank.rank}", detail=f"{rank.describe()}; {finding.detail}")


def _images(why_not: str | None) -> Finding:
    if why_not is None:
        return Finding("images", "ok", "the model sees images")
    return Finding("images", "skip", f"the model does not see images, because {why_not}", "Each is swapped for a note.")


def _restore(chosen: Settings, config: str | None, status: Status | None, wanted: bool) -> list[Finding]:
    if not wanted:
        advice = "Add --check-restore to compare a restored run with a whole one."
        return [Finding("restore", "skip", "not checked", advice)]
    try:
        result = client.call("check", None) if status else inspect("restore", chosen, config)
    except UserError as error:
        return [Finding("restore", "fail", str(error), "Mend that, and run the check again.")]
    drafts = result["drafts"]  # None for a model that cannot draft
    return [_restored(result), _drafted(drafts)] if drafts else [_restored(result)]


def _drafted(result: Json) -> Finding:
    agree = f"the likeliest token was the same at {result['same_tokens']} of {result['tokens']} places"
    detail = f"drafts moved the logprobs by {result['mean_difference']:.2g} on average, and {agree}"
    if result["within_rounding"]:
        return Finding("drafts", "ok", detail)
    return Finding("drafts", "fail", f"{detail}: more than rounding", f'Set speculation = "off". {_REPORT}')


def _restored(result: Json) -> Finding:
    if result["equal"]:
        return Finding("restore", "ok", f"a restored run equals an uninterrupted one over {result['tokens']} tokens")
    moved = f"a restore moved the top logprobs by up to {result['largest_difference']:.2g}"
    if result["quantizes_kv"]:
        return Finding("restore", "warn", moved, "That is the price of kv_precision; `native` is exact.")
    return Finding("restore", "fail", moved, _REPORT)

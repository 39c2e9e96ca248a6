"""Converts our status to the shape of qMLX's /v1/status, so that its scripts keep working."""

from qmlxd.core.monitoring.status import RequestStatus, Status
from qmlxd.core.request import Json

_PHASES = {"decode": "generation", "restore": "prefill", "paused": "queued"}  # where qMLX's word differs


def qmlx_status(status: Status, steps: int) -> Json:
    memory = status.memory
    if status.state == "loading" or memory is None:
        return {"status": "not_loaded", "model": None, "requests": []}
    totals = status.totals
    running = [_request(request, "running") for request in status.running_requests]
    waiting = [_request(request, "waiting") for request in status.queue]
    return {
        "status": "generating" if running or waiting else "idle",
        "model": status.model,
        "uptime_s": status.uptime_seconds,
        "steps_executed": steps,
        "num_running": len(running),
        "num_waiting": len(waiting),
        "total_requests_processed": totals.requests,
        "total_prompt_tokens": totals.reused_tokens + totals.computed_tokens,
        "total_completion_tokens": totals.generated_tokens,
        "generation_tps": totals.decode_tokens_per_second or 0.0,
        "prompt_tps": totals.prefill_tokens_per_second or 0.0,
        "metal": {
            "active_memory_gb": _gigabytes(memory.active_bytes),
            "peak_memory_gb": _gigabytes(memory.peak_bytes),
            "cache_memory_gb": _gigabytes(memory.pool_bytes),
        },
        "cache": {
            "enabled": True,
            "bytes": status.cache.bytes,
            "max_bytes": status.cache.max_bytes,
            "limit_bytes": status.cache.limit_bytes,
            "limited_by": status.cache.limited_by,
        },
        "requests": running + waiting,
    }


def _request(request: RequestStatus, status: str) -> Json:
    return {
        "request_id": request.id,
        "status": status,
        "phase": _PHASES.get(request.phase, request.phase),
        "elapsed_s": request.age_seconds,
        "prompt_tokens": request.prompt_tokens,
        "completion_tokens": request.generated_tokens,
        "max_tokens": request.max_tokens,
        "progress": request.progress,
        "cached_tokens": request.reused_tokens,
    }


def _gigabytes(size: int) -> float:
    return round(size / 1e9, 2)

"""A cache folder that commit fabea33 wrote, with its tiny random model and the three requests that filled it.

Only `weights.json` is left out: it remembers hashes by absolute path.
"""

import json
import shutil

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT, ask, prose, report, result, user
from tools.process import Daemon

STORED = ROOT / "tests/data/format-1-folder"
LONGEST_TAIL = 20  # this model has a token for each byte


def test_the_first_releases_cache_opens_whole_and_every_conversation_hits(tmp_path):
    shutil.copytree(STORED / "cache", tmp_path / "cache")
    stored = {path.name for path in STORED.glob("cache/tree-*/*.safetensors")}
    with Daemon(STORED / "model", tmp_path) as daemon:
        assert {row["session"] for row in report(daemon, "sessions")["sessions"]} == {
            "completions",
            "responses",
            "messages",
        }
        for request in map(json.loads, (STORED / "requests.jsonl").read_text().splitlines()):
            response = daemon.http.post(request["path"], json=request["body"])
            done = daemon.admin("why", id=response.headers["x-request-id"])["request"]
            assert done["prompt_tokens"] == request["prompt_tokens"] > 300
            assert done["prompt_tokens"] - done["reused_tokens"] <= LONGEST_TAIL
            if "logprobs" in request:
                assert np.allclose(result(response.json()).logprobs, request["logprobs"], atol=1e-4)
        daemon.settle()
        assert stored <= {path.name for path in daemon.records()}


def fields_of(value, prefix=""):
    if isinstance(value, list):
        return {field for each in value for field in fields_of(each, prefix)}
    if isinstance(value, dict):
        return {field for key, each in value.items() for field in {prefix + key, *fields_of(each, f"{prefix}{key}.")}}
    return set()


def test_reports_keep_the_first_releases_fields_and_metrics_exactly_their_labels(daemon):
    """The file holds what that commit gave after one request."""
    first = json.loads((ROOT / "tests/data/first-release-fields.json").read_text())
    ask(daemon, [user(prose(50, seed=2026))])
    families = text_string_to_metric_families(daemon.http.get("/metrics").text)
    metrics = {" ".join([sample.name, *sorted(sample.labels)]) for family in families for sample in family.samples}
    assert set(first.pop("/metrics")) <= metrics
    for name, fields in first.items():
        answer = daemon.http.get(name).json() if name.startswith("/") else report(daemon, name)
        assert set(fields) <= fields_of(answer)

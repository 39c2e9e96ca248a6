"""Downloads that were cut short, from a hub on loopback that serves ranges."""

import hashlib
import json
import random
import signal
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock

from qmlxd.core.errors import TransientError, UserError
from qmlxd.core.units import MiB
from qmlxd.models.downloads.download import Download
from qmlxd.models.locate import NotDownloadedError, locate
from tests.support import wait_until
from tests.support.processes.stand_ins import HELD_AFTER, Account, Hub, HubRequest
from tools.process import BIN

NAME = "some/where"
SHARDS = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
FILES = {name: name.encode() for name in [*SHARDS, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]}
FILES["config.json"] = b"{}"
FILES["model.safetensors.index.json"] = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
LARGE = random.Random(0).randbytes(HELD_AFTER + MiB)
HEADER = b'{"a":{"dtype":"U8","shape":[99],"data_offsets":[0,99]}}'
TENSORS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(99)


def etag_of(data):
    return hashlib.sha256(data).hexdigest()


class RangeRequest(HubRequest):
    """As the real hub does with large files, it gives each file's SHA-256 as its ETag."""

    def do_HEAD(self):
        if self.server.silence:
            self.server.silence.wait()
            return b""
        if "/resolve/" not in self.path:
            return super().do_HEAD()
        name = self.path.partition(f"/{self.COMMIT}/")[2] or "config.json"
        data = self.server.models[NAME].files[name]
        asked = self.headers["Range"] if self.server.serves_ranges else None
        start = int(asked.removeprefix("bytes=").rstrip("-")) if asked else 0
        if self.command == "GET":
            self.server.sent.append((name, start))
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - start))
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", f'"{etag_of(data)}"')
        self.end_headers()
        return data[start:]


@pytest.fixture(scope="module")
def server():
    with Hub() as it:
        it.RequestHandlerClass = RangeRequest
        yield it


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """This process uses it too, with an empty cache."""
    server.serves_ranges = True
    server.silence = None
    server.sent = []
    server.authorizations = []
    server.repo = tmp_path / "hub/models--some--where"
    server.env["HF_HUB_CACHE"] = str(server.repo.parent)
    serve(server, FILES)
    endpoint = server.env["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    return server


def serve(hub, files):
    hub.models[NAME] = SimpleNamespace(files=files, sizes={name: len(data) for name, data in files.items()})


def parts(hub):
    return list(hub.repo.glob("blobs/*.incomplete"))


def leave_part(hub, name, data):
    (hub.repo / "blobs").mkdir(parents=True, exist_ok=True)
    (hub.repo / "blobs" / name).write_bytes(data)


def leave_snapshot(hub, files):
    """As an older huggingface_hub does, with no listing."""
    snapshot = hub.repo / "snapshots" / HubRequest.COMMIT
    snapshot.mkdir(parents=True)
    (hub.repo / "refs").mkdir()
    (hub.repo / "refs/main").write_text(snapshot.name)
    for name in files:
        (snapshot / name).write_bytes(FILES[name])
    return snapshot


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("command", "number"),
    [(("qmlxctl", "pull", NAME, "--force"), signal.SIGKILL), (("qmlxd", "serve", NAME, "--port", "0"), signal.SIGTERM)],
    ids=["pull is killed", "the daemon is stopped"],
)
def test_a_download_goes_on_in_the_middle_of_a_file_and_leaves_no_part(hub, tmp_path, command, number):
    files = FILES | {SHARDS[1]: LARGE}
    serve(hub, files)
    hub.large_files_may_end.clear()
    first = Account(tmp_path).background(BIN / command[0], *command[1:], **hub.env)
    wait_until(lambda: [part.stat().st_size for part in hub.repo.glob(f"blobs/{etag_of(LARGE)}*")] == [10 * MiB])
    first.process.send_signal(number)
    first.finish()
    hub.large_files_may_end.set()

    download = Download()
    assert contents(download.pull(NAME)) == files
    assert [start for name, start in hub.sent if name == SHARDS[1]] == [0, 10 * MiB]
    assert download.latest.done_bytes == download.latest.total_bytes >= len(LARGE)
    assert parts(hub) == []


@pytest.mark.parametrize("fault", ["holes", "too long", "no ranges"])
def test_a_part_that_cannot_be_continued_is_fetched_again(hub, fault):
    shard = FILES[SHARDS[0]]
    left = {"holes": bytes(9), "too long": shard * 2, "no ranges": shard[:9]}[fault]
    leave_part(hub, f"{etag_of(shard)}.qmlxd.incomplete", left)
    hub.serves_ranges = fault != "no ranges"
    assert contents(Download().pull(NAME)) == FILES


def test_abandoned_parts_go_and_one_that_another_program_is_writing_stays(hub):
    leave_snapshot(hub, FILES)
    for name in ("aa.0123abcd.incomplete", "bb.qmlxd.incomplete", "cc.incomplete", "dd.incomplete"):
        leave_part(hub, name, b"left")
    locks = hub.repo.parent / ".locks" / hub.repo.name
    locks.mkdir(parents=True)
    with WeakFileLock(locks / "cc.lock"):
        Download().pull(NAME)
    assert ([part.name for part in parts(hub)], hub.sent) == (["cc.incomplete"], [])


@pytest.mark.parametrize("lacking", FILES)
def test_pull_fetches_what_a_snapshot_without_a_listing_lacks(hub, lacking):
    leave_snapshot(hub, FILES.keys() - {lacking})
    if lacking not in ("chat_template.jinja", "model.safetensors.index.json"):  # only the hub knows of these
        with pytest.raises(NotDownloadedError):
            locate(NAME, download=False)
    assert contents(Download().pull(NAME)) == FILES
    assert hub.sent == [(lacking, 0)]


def test_a_snapshot_that_looks_whole_serves_and_pulls_without_the_hub(hub, monkeypatch):
    snapshot = leave_snapshot(hub, FILES)
    assert (Download().model(NAME), hub.authorizations, hub.sent) == (snapshot, [], [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Download().pull(NAME) == snapshot


def test_a_silent_hub_fails_only_the_pull_of_a_model_that_may_not_be_whole(hub, monkeypatch, request):
    monkeypatch.setattr("qmlxd.models.downloads.hub._LISTING_SECONDS", 0.1)
    monkeypatch.setattr("qmlxd.models.downloads.hub._DRY_RUN_SECONDS", 0.1)
    hub.silence = threading.Event()
    request.addfinalizer(hub.silence.set)
    with pytest.raises(TransientError, match="has not listed"):
        Download().pull(NAME)
    snapshot = leave_snapshot(hub, FILES)
    assert Download().pull(NAME) == snapshot
    (snapshot / SHARDS[0]).write_bytes(TENSORS[:-1])
    with pytest.raises(UserError, match="is cut short"):
        Download().pull(NAME)
    (snapshot / "chat_template.jinja").unlink()
    with pytest.raises(TransientError, match="no chat template"):
        Download().pull(NAME)


def test_pull_fails_if_the_hub_lacks_a_shard_that_the_index_names(hub):
    serve(hub, {name: data for name, data in FILES.items() if name != SHARDS[1]})
    for _ in ("downloading", "on disk"):
        with pytest.raises(UserError, match=SHARDS[1]):
            Download().pull(NAME)


@pytest.mark.parametrize("has_listing", [True, False])
def test_pull_fetches_a_truncated_shard_again_and_keeps_the_owners_edits(hub, has_listing):
    files = FILES | dict.fromkeys(SHARDS, TENSORS) | {SHARDS[1]: TENSORS + b"more"}
    serve(hub, files)
    snapshot = Download().pull(NAME) if has_listing else leave_snapshot(hub, FILES)
    edits = {"chat_template.jinja": b"mine", SHARDS[1]: TENSORS}
    for name, data in (edits | {SHARDS[0]: TENSORS[:-1]}).items():
        (snapshot / name).write_bytes(data)
    assert contents(Download().pull(NAME)) == files | edits


def test_a_download_brings_a_heads_side_file_and_a_copy_without_it_still_starts(hub, monkeypatch):
    files = FILES | {"optiq/mtp.safetensors": b"head"}
    serve(hub, files)
    folder = Download().model(NAME)
    assert contents(folder) == files
    (folder / "optiq/mtp.safetensors").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Download().pull(NAME) == locate(NAME, download=False) == folder

"""What an idle worker does: it measures what drafts cost, and keeps the resident cache until its memory is wanted."""

import json
import math
import shutil
import threading
from itertools import cycle
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from qmlxd.core.units import GiB
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.plan import make_plan
from qmlxd.engine.protocol import DeviceError
from qmlxd.scheduler.profiler import IdleProfiler
from qmlxd.scheduler.spec_decode.cost_model import RowCosts
from qmlxd.scheduler.spec_decode.timings import STEP_SIZES
from qmlxd.settings.settings import Settings
from qmlxd.util.system import pressure
from tests.support import Local, distance, prose, user, wait_until
from tests.support.engine.machines import MACHINES, geometry_of
from tools.scripted_model import add_mtp

HELLO = [user("CUE_HELLO")]
TRUE_COSTS = [1 + num_tokens / 10 for num_tokens in STEP_SIZES]
PASSES_A_ROUND = 6 + len(STEP_SIZES)


class Machine:
    """A clock that only an engine's forward passes and the test advance, and a record of those passes."""

    def __init__(self):
        self.now = 0.0
        self.slowdown = lambda num_tokens: 1
        self.on_pass = lambda: None
        self.passes = []  # the cache of each

    def count_pass(self, cache, num_tokens):
        self.passes.append(cache)
        self.now += (1 + num_tokens / 10) * self.slowdown(num_tokens)
        self.on_pass()

    def engine(self, *arguments):
        return TimedEngine(self, *arguments)

    def at_pass(self, number, action):
        """Run `action` during the forward pass that is `number` from now."""
        goal = len(self.passes) + number
        self.on_pass = lambda: len(self.passes) == goal and action()


class TimedEngine(MlxEngine):
    def __init__(self, machine, *arguments):
        super().__init__(*arguments)
        self._machine = machine

    def forward(self, items):
        self._machine.count_pass(items[0].cache, sum(1 + len(item.draft) for item in items))
        return super().forward(items)

    def sample(self, items):
        if fed := [item for item in items if item.feed]:
            self._machine.count_pass(fed[0].cache, len(fed))
        return super().sample(items)

    def time_attention(self, num_tokens):
        assert super().time_attention(num_tokens) > 0
        return 1e-6

    def time_mtp(self):
        assert super().time_mtp() > 0
        return 0.25


@pytest.fixture
def machine(monkeypatch):
    it = Machine()
    monkeypatch.delenv("QMLXD_PROFILE")
    monkeypatch.setattr("qmlxd.engine.memory.profile._CPU_CONTEXT", 64)
    clock = SimpleNamespace(monotonic=lambda: it.now, perf_counter=lambda: it.now)
    monkeypatch.setattr("qmlxd.scheduler.profiler.time", clock)
    return it


@pytest.fixture
def soon_idle(monkeypatch):
    monkeypatch.setattr("qmlxd.scheduler.worker._IDLE_FLUSH_SECONDS", 0)
    monkeypatch.setattr("qmlxd.scheduler.worker._IDLE_TICK_SECONDS", 0.01)
    monkeypatch.setattr("qmlxd.scheduler.worker._RELEASE_TICKS", 2)


@pytest.fixture
def may_measure(monkeypatch, soon_idle):
    """An event before which no worker measures."""
    event = threading.Event()
    is_due = IdleProfiler.is_due
    monkeypatch.setattr(IdleProfiler, "is_due", lambda *arguments: event.is_set() and is_due(*arguments))
    return event


@pytest.fixture(scope="module")
def with_mtp(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("mtp") / "model")
    add_mtp(folder)
    return folder


def costs(profile):
    return pytest.approx([each.seconds for each in profile.passes])


def is_measured(local):
    return local.served_model.jobs.latency_profile.plain_seconds == pytest.approx(1.1)


def next_turn(messages, reply):
    return [*messages, reply.message, user("CUE_DONE")]


def test_a_first_start_answers_before_it_measures_and_keeps_what_it_then_finds(
    with_mtp, tmp_path, machine, may_measure, cold
):
    messages = [user(prose(100) + " CUE_HELLO")]
    file = tmp_path / "cache" / "costs.json"
    with Local(with_mtp, tmp_path / "cache", machine.engine) as local:
        assert len(machine.passes) <= 2  # the warm-up
        first = local.ask(messages)
        assert local.served_model.draft_sources() == ["lookup", "mtp"]
        wait_until(lambda: not local.served_model.engine.memory().pool_bytes)
        may_measure.set()
        wait_until(file.exists)
        may_measure.clear()
        measured = local.served_model.jobs.latency_profile
        assert (costs(measured), measured.mtp_seconds) == (TRUE_COSTS, 0.25)
        wait_until(lambda: not local.served_model.engine.memory().pool_bytes)
        second = local.ask(next_turn(messages, first))
        assert (second.progress.loads, second.cached >= first.prompt) == (0, True)
        assert len(local.served_model.engine._caches) == 1
    assert distance(second, cold(next_turn(messages, first))) < 1e-3
    with Local(with_mtp, tmp_path / "cache", machine.engine) as local:
        assert local.served_model.jobs.latency_profile == measured
    with Local(with_mtp, tmp_path / "cache", machine.engine, speculation="lookup") as local:
        assert (is_measured(local), local.served_model.draft_sources()) == (False, ["lookup"])


@pytest.mark.parametrize("number", [3, PASSES_A_ROUND + 10], ids=["in a plain step", "in a draft step"])
def test_a_request_stops_the_measurement_which_goes_on_afterwards(model, tmp_path, machine, may_measure, number):
    pending = []

    def arrive():
        machine.now += 100  # it has disturbed this pass
        pending.append(local.submit(HELLO))

    with Local(model, tmp_path / "cache", machine.engine) as local:
        built_in = local.served_model.jobs.latency_profile
        machine.passes.clear()
        machine.at_pass(number, arrive)
        may_measure.set()
        reply = wait_until(lambda: pending)[0].wait()
        wait_until(lambda: is_measured(local))
        assert costs(local.served_model.jobs.latency_profile) == TRUE_COSTS
    assert reply.text == "Hello there."
    assert reply.job.proposer.costs.shared_seconds == RowCosts(built_in).shared_seconds
    assert machine.passes.count(machine.passes[0]) == number
    assert machine.passes.count(machine.passes[-1]) == 3 * PASSES_A_ROUND - (number - 1 if number > 6 else 0)


def test_an_unload_stops_the_measurement_and_the_watchdog_sees_each_pass(model, tmp_path, machine, may_measure):
    with Local(model, tmp_path / "cache", machine.engine) as local:
        worker = local.served_model.worker
        idle_since = local.served_model.jobs.idle_since
        seen = []

        def leave():
            seen.append((worker.heartbeat.busy, worker.heartbeat.beats >= 9))
            worker.leave()

        machine.passes.clear()
        machine.at_pass(10, leave)
        may_measure.set()
        wait_until(lambda: seen)
        local._loop.call(local.loader.unload)
        assert (seen, len(machine.passes)) == ([(True, True)], 10)
        assert local.served_model.jobs.idle_since == idle_since


def test_a_bad_profile_that_a_release_stored_is_replaced(model, tmp_path, machine, may_measure):
    file = tmp_path / "cache" / "costs.json"
    may_measure.set()
    with Local(model, tmp_path / "cache", machine.engine):
        wait_until(file.exists)
    may_measure.clear()
    (key,) = json.loads(file.read_text())
    passes = [{"rows": rows, "seconds": 1.1 * rows**2, "seconds_a_token": 1e-6} for rows in STEP_SIZES]
    bad = {"plain_seconds": 1.1, "passes": passes, "head_seconds": None}
    file.write_text(json.dumps({key: bad, "another model": bad}))
    with Local(model, tmp_path / "cache", machine.engine) as local:
        assert local.served_model.jobs.latency_profile.passes[1].seconds == 4.4
        may_measure.set()
        wait_until(lambda: json.loads(file.read_text())[key] != bad)
        assert costs(local.served_model.jobs.latency_profile) == TRUE_COSTS
    assert json.loads(file.read_text())["another model"] == bad


@pytest.fixture
def engine(model, machine):
    it = machine.engine(model, Settings())
    it.load()
    return it


def measure_when_due(profiler, machine):
    """Let time pass until the next try, and make it. Returns the pause, or infinity if no try comes in a day."""
    for pause in range(0, 86_400, 15):
        if profiler.is_due(0):
            profiler.measure(should_stop=lambda: False)
            return pause
        machine.now += 15.001
    return math.inf


def test_a_disturbed_measurement_is_taken_again_after_ever_longer_pauses(engine, machine):
    adopted = []
    profiler = IdleProfiler(engine, None, adopted.append)
    slowdowns = cycle([2, 3, 5])
    machine.slowdown = lambda num_tokens: next(slowdowns) if num_tokens == 8 else 1
    with capture_logs() as lines:
        assert [measure_when_due(profiler, machine) for _ in range(3)] == [0, 15, 30]
    assert (adopted, ["disturbed" in line["event"] for line in lines]) == ([], [True] * 3)
    machine.slowdown = lambda num_tokens: 1
    assert [measure_when_due(profiler, machine) for _ in range(3)] == [60, 120, math.inf]
    assert [costs(profile) for profile in adopted] == [TRUE_COSTS]


def test_steady_load_spoils_a_profile_only_until_it_ends_and_never_a_good_one(engine, machine):
    def busy(num_tokens):
        return 3 if num_tokens > 4 else 1

    adopted = []
    profiler = IdleProfiler(engine, None, adopted.append)
    for machine.slowdown in (busy, lambda num_tokens: 1, busy):
        measure_when_due(profiler, machine)
    assert [costs(profile) == TRUE_COSTS for profile in adopted] == [False, True]
    assert measure_when_due(profiler, machine) == math.inf


def test_no_measurement_is_due_without_room_in_the_plan(with_mtp, machine, monkeypatch):
    engine = machine.engine(with_mtp, Settings())
    plan = engine.describe().plan
    profiler = IdleProfiler(engine, None, print)
    monkeypatch.setattr(type(plan), "fits_mtp", lambda self, position: position < 1000)
    assert [profiler.is_due(position) for position in (999, 1000)] == [True, False]
    full = SimpleNamespace(active_bytes=plan.peak_bytes - plan.queue_bytes - plan.pool_bytes)
    monkeypatch.setattr(engine, "memory", lambda: full)
    assert not profiler.is_due(0)


@pytest.mark.parametrize(("name", "bits", "gib"), MACHINES)
@pytest.mark.parametrize("max_context", [None, 4096])
def test_every_mac_has_room_to_measure_beside_half_its_context(name, bits, gib, max_context, monkeypatch):
    monkeypatch.delenv("QMLXD_PROFILE")
    dims = geometry_of(name, bits)
    plan = make_plan(dims, gib * GiB, 2048, max_context)
    position = plan.context // 2
    active = dims.weight_bytes + dims.state_bytes + plan.kv_capacity(position, position) * dims.token_bytes
    engine = SimpleNamespace(
        describe=lambda: SimpleNamespace(plan=plan), memory=lambda: SimpleNamespace(active_bytes=active)
    )
    assert IdleProfiler(engine, None, print).is_due(position)


def test_a_fault_ends_the_measuring_and_only_the_devices_ends_more(engine, machine):
    def fail(error):
        raise error

    profiler = IdleProfiler(engine, None, print)
    machine.at_pass(1, lambda: fail(DeviceError()))
    with pytest.raises(DeviceError):
        measure_when_due(profiler, machine)
    machine.at_pass(1, lambda: fail(ValueError()))
    assert [measure_when_due(profiler, machine) for _ in range(2)] == [0, math.inf]
    assert not engine._caches


def test_the_resident_cache_stays_through_idleness_until_memory_is_short(model, tmp_path, soon_idle, monkeypatch):
    is_short = False
    num_checks = []
    monkeypatch.setattr("qmlxd.scheduler.worker.is_memory_short", lambda: num_checks.append(1) or is_short)
    messages = [user(prose(200) + " CUE_DONE")]
    with Local(model, tmp_path / "cache") as local:
        engine = local.served_model.engine
        reply = local.ask(messages)
        num_checks.clear()
        wait_until(lambda: len(num_checks) > 2)
        assert engine.memory().pool_bytes == 0
        reply = local.ask(messages := next_turn(messages, reply))
        assert (reply.progress.loads, reply.computed < 40) == (0, True)
        is_short = True
        wait_until(lambda: not engine._caches)
        reply = local.ask(next_turn(messages, reply))
        assert (reply.progress.loads, reply.computed < 40) == (1, True)


@pytest.mark.parametrize(
    ("task", "num_loads"),
    [
        pytest.param(lambda model: model.worker.call(lambda: None).result(), 0, id="a cheap task"),
        pytest.param(lambda model: model.worker.drop_resident_cache("other"), 0, id="clearing another session"),
        pytest.param(lambda model: model.worker.drop_resident_cache("mine"), 1, id="clearing its own"),
        pytest.param(lambda model: model.check_restore(), 1, id="the self-test"),
    ],
)
def test_only_a_task_that_wants_its_memory_frees_the_resident_cache(local, task, num_loads):
    reply = local.ask(HELLO, "mine")
    task(local.served_model)
    assert local.ask(next_turn(HELLO, reply), "mine").progress.loads == num_loads


@pytest.mark.parametrize(("level", "is_short"), [(None, False), (1, False), (2, True), (4, True)])
def test_a_mac_is_short_of_memory_when_its_kernel_warns(monkeypatch, level, is_short):
    def sysctlbyname(name, value, size, *new):
        assert (name, size._obj.value) == (b"kern.memorystatus_vm_pressure_level", 4)
        if level:
            value._obj.value = level
        return 0 if level else -1

    monkeypatch.setattr(pressure, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(pressure.ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert pressure.is_memory_short() is is_short


@pytest.mark.parametrize(("available", "is_short"), [(4, True), (6, False)])
def test_linux_is_short_of_memory_when_little_is_available(monkeypatch, available, is_short):
    monkeypatch.setattr(pressure, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(pressure.psutil, "virtual_memory", lambda: SimpleNamespace(available=available, total=100))
    assert pressure.is_memory_short() is is_short

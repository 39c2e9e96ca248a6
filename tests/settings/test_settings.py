import re
import threading

import pytest

from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB, parse_bytes
from qmlxd.settings import flags, paths, settings
from qmlxd.util.system import volumes
from tests.support import ROOT


def load(tmp_path, text, given=None, encoding="utf-8", **environ):
    (file := tmp_path / "config.toml").write_bytes(text.encode(encoding))
    return settings.load(given or {}, str(file), environ)


def test_the_example_names_every_setting_and_each_has_a_flag(tmp_path):
    text = (ROOT / "config/example.toml").read_text()
    assert load(tmp_path, text) == settings.Settings()
    assert load(tmp_path, re.sub(r"(?m)^#(?=[\w[])", "", text)).cache_max_bytes == 100 * GiB
    names = set(settings.Settings.__struct_fields__) - {"max_context_is_cap", "resident"}
    assert set(settings.read_file(tmp_path / "config.toml")) == names == {*flags.parse(["serve"]).settings, "models"}


def test_a_resident_model_and_its_presets_have_a_modest_context_and_none_of_the_large_models_settings(tmp_path):
    tables = '[models.a]\nmodel = "b/c"\nresident = true\n[models.cold]\nmodel = "a"\n[models.swapped]\nmodel = "b/c"'
    named = load(tmp_path, f'max_context = 200000\ncluster = "tensor"\n{tables}').by_name()
    assert (named["a"].max_context, named["a"].cluster, named["a"].wired_limit) == (8192, None, False)
    assert named["a"].load_key == named["cold"].load_key != named["swapped"].load_key


def test_the_122b_profile_loads():
    assert "122B" in settings.load({}, str(ROOT / "config/qwen3.5-122b-96gb.toml"), {}).model


def test_a_flag_beats_a_variable_beats_the_file(tmp_path):
    assert load(tmp_path, "port = 1").port == 1
    assert load(tmp_path, "port = 1", QMLXD_PORT="2").port == 2
    assert load(tmp_path, "port = 1", {"port": "3"}, QMLXD_PORT="2").port == 3
    old = load(tmp_path, "", QMLX_API_KEY="old", QMLXD_API_KEY="new", QMLX_KV_CHECKPOINT_MAX_BYTES="0")
    assert (old.api_key, old.cache_max_bytes) == ("new", 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_a_byte_order_mark_crlf_dashes_and_a_tilde(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", "/Users/ada")
    loaded = load(tmp_path, 'cache-dir = "~/cache"\r\ncache_max_bytes = "2 GiB"\r\n', encoding=encoding)
    assert (str(loaded.cache_path), loaded.cache_max_bytes) == ("/Users/ada/cache", 2 * GiB)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("resident = true", "resident stands in a small model's"),
        ("[models.a]\nresident = true", "is a preset of the default model, which cannot be resident"),
        ('model = "a"\n[models.a]\nmodel = "b/c"\nresident = true', "is resident, so it cannot be the default"),
        ("cache_max_byte = 1", "nearest known one is 'cache_max_bytes'"),
        ('port = "eighty"', "port: bad value 'eighty'"),
        ('cache_max_bytes = "lots"', "not a size"),
        ('cache_max_bytes = "0.4B"', "less than a byte"),
        ("max_context_is_cap = true", "unknown setting"),
        ("[server]\nport = 1", "top level"),
        ("port = ", "not valid TOML"),
        ("max_context = 9\nmax-context = 9", "set twice"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, says):
    with pytest.raises(UserError, match=says):
        load(tmp_path, text)


def test_sizes_parse_in_both_systems():
    assert [parse_bytes(text) for text in ("500MB", "2 GiB", "1.5kib", "0", "7B")] == [5 * 10**8, 2 * GiB, 1536, 0, 7]


@pytest.mark.parametrize("typed", ["100", "0.4", "1048575", "1_000", "100.0"])
def test_a_small_size_without_a_unit_is_refused_from_every_source(tmp_path, typed):
    sources = {
        "config.toml: cache_max_bytes": lambda: load(tmp_path, f"cache_max_bytes = {typed}"),
        "config.toml: cache-max-bytes": lambda: load(tmp_path, f'cache-max-bytes = "{typed}"'),
        "QMLXD_CACHE_MAX_BYTES": lambda: load(tmp_path, "", QMLXD_CACHE_MAX_BYTES=typed),
        "QMLX_KV_CHECKPOINT_MAX_BYTES": lambda: load(tmp_path, "", QMLX_KV_CHECKPOINT_MAX_BYTES=typed),
        "--cache-max-bytes": lambda: load(tmp_path, "", {"cache_max_bytes": typed}),
    }
    for name, source in sources.items():
        with pytest.raises(UserError, match=f"{name}: .* needs a unit, as in .*GiB"):
            source()


@pytest.mark.parametrize(
    ("typed", "size"), [("0", 0), ("0.0", 0), ('"0GB"', 0), ("1048576", 2**20), ("1e11", 10**11), ('"100B"', 100)]
)
def test_no_cap_a_large_bare_number_and_a_small_size_with_its_unit_are_taken(tmp_path, typed, size):
    assert load(tmp_path, f"cache_max_bytes = {typed}").cache_max_bytes == size


def test_a_repetition_penalty_of_0_is_off(tmp_path):
    assert load(tmp_path, "default_repetition_penalty = 0").default_repetition_penalty == 0
    with pytest.raises(UserError, match="0 for off"):
        load(tmp_path, "default_repetition_penalty = 0.001")


def test_a_long_home_still_gets_a_socket_path_that_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("QMLXD_HOME", str(tmp_path / ("long" * 30)))
    assert len(str(paths.socket_dir() / "admin-65535.sock")) < 104


def test_a_volume_that_hangs_is_reported(tmp_path):
    release = threading.Event()
    with pytest.raises(UserError, match="did not answer"):
        volumes.probe_volume(tmp_path, 0.05, lambda path: release.wait())
    release.set()


@pytest.mark.parametrize("character", ["\x00", "\x1b", "\n", "\t", "\x7f", "\x9b", "\u2028", "\u202e"])
def test_a_control_character_in_the_served_name_is_refused_from_every_source(tmp_path, character):
    name = f"a{character}b"
    sources = [
        lambda: load(tmp_path, f'served_model_name = "a\\u{ord(character):04x}b"'),
        lambda: load(tmp_path, "", QMLXD_SERVED_MODEL_NAME=name),
        lambda: load(tmp_path, "", {"served_model_name": name}),
    ]
    for source in sources:
        with pytest.raises(UserError, match="control character") as refusal:
            source()
        assert character not in str(refusal.value)
    assert load(tmp_path, "", {"model": name}).model_name == ascii(name)[1:-1]


def test_a_served_name_may_be_in_any_script(tmp_path):
    name = "通义\u00a0é 👩\u200d💻"
    assert load(tmp_path, "", {"served_model_name": name}).model_name == name


def test_tables_name_models_and_presets_and_inherit_the_rest(tmp_path):
    text = """
        model = "org/big"
        mtp_model = "org/head"
        default_top_k = 5
        [models.Qwen3.5-4B]
        model = "org/small"
        [models."careful one"]
        default-temperature = "0.2"
    """
    named = load(tmp_path, text).by_name()
    shown = {
        name: (each.model, each.mtp_model, each.default_top_k, each.default_temperature) for name, each in named.items()
    }
    assert shown == {
        "org/big": ("org/big", "org/head", 5, None),
        "Qwen3.5-4B": ("org/small", None, 5, None),
        "careful one": ("org/big", "org/head", 5, 0.2),
    }


def test_a_model_may_be_a_tables_name(tmp_path):
    text = """
        model = "small"
        [models.small]
        model = "org/small"
        default_top_k = 5
        [models.big]
        model = "org/big"
        default_top_k = 7
        [models.big.careful]
        model = "big"
        [models.preset]
    """
    chosen = load(tmp_path, text)
    assert (chosen.model, chosen.model_name) == ("org/small", "small")
    assert {name: (each.model, each.default_top_k) for name, each in chosen.by_name().items()} == {
        "small": ("org/small", 5),
        "big": ("org/big", 7),
        "big.careful": ("org/big", 7),
        "preset": ("org/small", None),
    }


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('models = ["a"]', r"written \[models.NAME\]"),
        ('[models]\na = "org/a"', r"models.a must be a table"),
        ("[models.a]\nport = 1", "port stands at the top, before the first table"),
        ('[models.a]\nmodle = "x"', r"\[models.a\] unknown setting 'modle'; the nearest known one is 'model'"),
        ("[models.a]\ndefault_top_p = 2", r"\[models.a\] default_top_p"),
        ('[models."a.b"]\n[models.a.b]', "the same name"),
        ('[models."a\\u001b"]', "cannot be a model's name"),
        ("".join(f"[models.m{n}]\n" for n in range(65)), "more than 64"),
        ('[model.small]\nmodel = "org/a"', r"only \[models.NAME\] is one"),
        ('[models.a]\nmodel = "b"\n[models.b]\nmodel = "a"', "leads back to itself"),
        ('[models.a]\nmodel = "org/a"\n[models.a.calm]\ndefault_top_k = 1', r"which model is \[models.a.calm\]"),
        ("idle_unload = 30", "idle_unload"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_table_or_a_time_is_named(tmp_path, text, says):
    with pytest.raises(UserError, match=says):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("0", 0), ('"never"', 0), ('"3s"', 3), ('"90 min"', 5400), ('"1.5H"', 5400)]
)
def test_the_idle_time_as_people_type_it(tmp_path, typed, seconds):
    assert load(tmp_path, f"idle_unload = {typed}").idle_unload == seconds


def test_max_num_seqs_comes_from_every_source_and_each_name_may_have_its_own(tmp_path):
    assert load(tmp_path, "").max_num_seqs == 1
    assert load(tmp_path, "max-num-seqs = 2", QMLXD_MAX_NUM_SEQS=" 3 ").max_num_seqs == 3
    named = load(tmp_path, "[models.same]\n[models.exact]\nmax_num_seqs = 1", {"max_num_seqs": "4"}).by_name()
    assert [each.max_num_seqs for each in named.values()] == [4, 4, 1]
    assert len({each.load_key for each in named.values()}) == 1


@pytest.mark.parametrize("value", ["0", "-1", "17", "2.5", "true", '"four"', '""'])
def test_a_bad_max_num_seqs_is_told_the_range(tmp_path, value):
    with pytest.raises(UserError, match=r"max_num_seqs: bad value .* from 1 to 16"):
        load(tmp_path, f"max_num_seqs = {value}")


@pytest.mark.parametrize(
    ("line", "in_force", "warning"),
    [("16", 16, ""), ("256", 16, "lowered to its limit, 16"), ("0 --launchd", 1, "is ignored")],
)
def test_a_command_line_from_when_max_num_seqs_had_no_effect_still_starts(tmp_path, line, in_force, warning):
    given = flags.parse(["serve", "--max-num-seqs", *line.split()])
    assert load(tmp_path, "", given.settings).max_num_seqs == in_force
    assert [warning in each for each in given.warnings] == [True] * bool(warning)

"""A `.env` file gives the same settings however it was written and saved."""

import codecs
import os
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import sot_env
from sot_env import SettingsError, SettingsWarning

PLAIN = "SOT_BACKEND=replay\n# für später\nSOT_EXPORT=/données\nSOT_LOG_LEVEL=2\n"
FORMS = {
    "plain": PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "no final newline": PLAIN.rstrip().encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "powershell": codecs.BOM_UTF16_LE + PLAIN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "utf-16 unmarked": PLAIN.encode("utf-16-le"),
    "utf-16 big-endian unmarked": PLAIN.encode("utf-16-be"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in PLAIN.splitlines(keepends=True)),
    "latin-1": PLAIN.encode("latin-1"),
    "references": "ROOT=/donn\nSOT_BACKEND=${UNSET:-replay}\nSOT_EXPORT=${ROOT}ées\nSOT_LOG_LEVEL=2".encode(),
    "foreign names": f"STRICT_MODE=enabled\nMIN_GRAPH_SIZE: 3\n{PLAIN}".encode(),
    "export": "export SOT_BACKEND=replay\nEXPORT SOT_EXPORT=/données\n$env:SOT_LOG_LEVEL = 2".encode(),
    "quotes": "SOT_BACKEND=\"replay\"\nSOT_EXPORT='/données'\nSOT_LOG_LEVEL=' 2 '".encode(),
    "spaces and comments": " SOT_BACKEND = replay # why\n\tSOT_EXPORT='/données' #\nSOT_LOG_LEVEL=2\t# 3".encode(),
    "letter case": "sot_backend=REPLAY\nSot_Export=/données\nsot_log_level=2".encode(),
    "other programs": f'BACKEND=pg\n[section]\nnot a binding\n{PLAIN}KEY="a\nSOT_LOG_LEVEL=9\n"\n'.encode(),
    "repeated": f"SOT_BACKEND=pir\n{PLAIN}".encode(),
}


def load(content):
    Path(".env").write_bytes(content)
    return sot_env.reload()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_settings(form, caplog):
    settings = load(FORMS[form])
    assert not caplog.records
    assert (settings.backend, settings.export, settings.log_level) == ("replay", Path("/données").absolute(), 2)


def test_precedence_and_origins():
    os.environ.update(SOT_LOG_LEVEL="3", SOT_BACKEND="pir", SOT_DISABLE="", MIN_GRAPH_SIZE="4")
    load(b"SOT_LOG_LEVEL=1\nSOT_DISABLE=1\nSOT_MIN_GRAPH_SIZE=9\n\n# size\n\nSOT_MAX_CACHE_SIZE=5\n")
    with sot_env.override(backend="replay") as settings:
        found = {name: (getattr(settings, name), origin) for name, origin in sot_env.origins().items()}
    assert found["backend"] == ("replay", "override()")
    assert found["log_level"] == (3, "the environment")
    assert found["disable"] == (False, "the environment")
    assert found["min_graph_size"] == (4, "the environment, as MIN_GRAPH_SIZE")
    assert found["max_cache_size"] == (5, ".env, line 7")
    assert found["strict_mode"] == (False, "the default")


def test_a_named_file_replaces_the_usual_one():
    Path("other.env").write_text("SOT_LOG_LEVEL=4")
    os.environ["SOT_ENV_FILE"] = "other.env"
    settings = load(b"SOT_BACKEND=pir")
    assert (settings.backend, settings.log_level) == ("native", 4)


def test_a_virtualenv_called_env_is_not_a_settings_file():
    Path(".env").mkdir()
    assert sot_env.reload().backend == "native"


def test_a_bad_value_names_its_line():
    with pytest.raises(SettingsError) as caught:
        load(b"A=1\r\n\r\nSOT_BACKEND=fast\r\n")
    assert str(caught.value) == "SOT_BACKEND='fast' (from .env, line 3) is not valid: expected native, replay or pir"


@pytest.mark.parametrize(
    "text",
    [
        b"\nSOT_BACKEND: pir",
        b'\nSOT_BACKEND="pir',
        b'OTHER="open\nSOT_BACKEND="pir"',
        b"SOT_BACKEND=replay\nSOT_BACKEND pir",
    ],
)
def test_a_malformed_line_of_ours_is_not_passed_over(text):
    with pytest.raises(SettingsError, match=r"\(from \.env, line 2\).*NAME=value"):
        load(text)


def test_a_misspelt_name_names_its_line():
    with pytest.warns(SettingsWarning, match=r"\.env, line 1.*SOT_BACKEND\?"):
        load(b"sot-backend=pir")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLAIN.encode() + "SOT_LOG_LEVEL=3\r\n".encode("utf-16"), "mixes encodings"),
        (b"# caf\xe9\n" + PLAIN.encode(), "line 4.* garbled"),
        ("SOT_EXPORT=/模型".encode("gbk"), "line 1.* garbled"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_file_that_would_be_misread_is_refused_by_name(content, cause):
    with pytest.raises(SettingsError, match=rf"\.env.*{cause}"):
        load(content)


def test_another_programs_variable_leaves_the_setting_to_the_next_source():
    os.environ.update(STRICT_MODE="enabled", MIN_GRAPH_SIZE="large")
    settings = load(b"STRICT_MODE=1")
    assert (settings.strict_mode, settings.min_graph_size) == (True, 0)
    assert "'enabled'" in sot_env.ignored_variables()["STRICT_MODE"]


@given(
    st.text("aé/ñÆßøü", min_size=1, max_size=6) | st.text("aé€模型кэ😀", min_size=1, max_size=6),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"]),
    st.sampled_from(["", "\n", "\r", "\r\n"]),
)
def test_short_files_are_decoded_exactly(folder, encoding, ending):
    assume(encoding != "latin-1" or max(folder) <= "ÿ")
    assert load(f"SOT_EXPORT=/x{folder}{ending}".encode(encoding)).export == Path(f"/x{folder}")


@given(st.binary(max_size=40))
def test_no_bytes_in_a_comment_change_a_setting(noise):
    comment = noise.replace(b"\n", b"").replace(b"\r", b"")
    try:
        assert load(b"SOT_LOG_LEVEL=1\n#" + comment + b"\nSOT_LOG_LEVEL=2").log_level == 2
    except SettingsError:
        assert min(comment) < ord(" ")  # control characters mark a file as binary

"""A damaged or hostile report or file of known differences gets one line, and a sound one opens."""

import io
import json
import sys

import pytest
from support import ROOT

from primrefs.decomps import Profile
from primrefs.tools import Report
from primrefs.tools.checking.known import load_known
from primrefs.tools.cli import main

GOOD = ROOT / "tests" / "data" / "aten-2.13.0.json"
REPORT = json.dumps(json.loads(GOOD.read_text()))
KNOWN = ["check", "--target", "aten", "--ops", "relu", "--dtypes", "int8", "--known"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def assert_refused(arguments, message, capsys):
    assert main([*map(str, arguments)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), message in err, len(err) < 1000) == ("", 1, True, True), err


BAD_KNOWN = {
    "a long number": ("version = " + "1" * 5000, "too many digits"),
    "a long hexadecimal": ("version = 0x" + "f" * 5000, "small whole number"),
    "deep arrays": ("known = " + "[" * 5000 + "]" * 5000, "limit of 32 levels"),
    "deep tables": ("known = " + "{a=" * 5000, "limit of 32 levels"),
    "a dotted key": ("a." * 30000 + "b = 1", "limit of 32 levels"),
    "a quoted dotted key": ("[" + '"," . ' * 30000 + "b]", "limit of 32 levels"),
    "a no-break space": ("version =\xa01", r"column 10): 'version =\xa01'"),
    "a long key": ("a" * 10**6 + " = 1", "unknown key"),
    "open quotes": ('"""' + '\\"""' * 10**5, "not valid TOML"),
    "too large": ("#" * (8 * 10**6 + 1), "limit of 8,000 kB"),
}


@pytest.mark.parametrize("name", BAD_KNOWN)
def test_bad_known_differences(name, path, capsys):
    text, message = BAD_KNOWN[name]
    path.write_text(text, "utf-8")
    assert_refused([*KNOWN, path], message, capsys)


HAND_WRITTEN = {
    "profile": (Profile.load, 'version = 1\nops = ["relu"]  # na\xefve\n'),
    "known": (
        lambda path: load_known(path, {"op": ["relu"]}),
        'version = 1\n[[known]]\nop = "relu"\nreason = "na\xefve"\n',
    ),
}
both_files = pytest.mark.parametrize(("load", "text"), HAND_WRITTEN.values(), ids=HAND_WRITTEN)


@both_files
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows_reads_the_same(load, text, encoding, path):
    path.write_text(text, "utf-8")
    clean = load(path)
    path.write_text(text, encoding, newline="\r\n")
    assert load(path) == clean
    path.write_text(text, "cp1252")
    with pytest.raises(ValueError, match=r"file:[24]: this is neither UTF-8 nor UTF-16"):
        load(path)


@both_files
@pytest.mark.parametrize(
    ("version", "message"),
    [
        *((x, "no quotes: version = 1") for x in ('"1"', "true", "1.0", "[1]")),
        ("2\nnew = 1", "format version 2; this release reads 1"),
    ],
)
def test_only_the_number_1_is_version_1(load, text, version, message, path):
    path.write_text(text.replace("1", version), "utf-8")
    with pytest.raises(ValueError, match=f"file:1: .*{message}"):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_reads_the_same(encoding, path):
    path.write_text(REPORT, encoding)
    assert Report.load(path) == Report.load(GOOD)


def test_an_inline_entry_gets_its_line(path):
    path.write_text('known = [\n{op = "relu", reason = "a"},\n{op = "rleu", reason = "b"},\n]')
    with pytest.raises(ValueError, match="file:3: unknown op"):
        load_known(path, {"op": ["relu"]})


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_brackets_and_dots_in_words_are_no_nesting(quote, path):
    words = "[{." * 40
    path.write_text(f'# {words}\n[[known]]\nop = "pow"\nreason = {quote}{words}{quote}\n')
    assert main([*KNOWN, str(path)]) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"seed": 0', '"seed": ' + "1" * 5000, "too many digits"),
        ('"seed": 0', '"seed": true', "got `bool` - at `$.seed`"),
        ('"seed": 0', '"seed": ' + "[" * 10**6, "nested too deeply"),
        ('"version": 1', '"version": true', "format version True"),
        ('"version": 1', '"version": "1"', "format version '1'"),
        ('"checked": ', '"checked": -', "at `$.cells[0].checked`"),
        ('"value": 0.0', '"value": 1' + "0" * 400, "at `$.cells[0].worst_ulp"),
        ('"value": 0.0', '"value": NaN', "at `$.cells[0].worst_ulp"),
        ('"findings"', '"Findings"', "lacks the key 'findings'"),
        ('"failed"', '"faild"', "lacks the key 'failed'"),
        ('"stale"', '"findings": [], "stale"', "the same key twice"),
        ('"cpu"', '"\\ud800"', "device is not valid Unicode"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_reports(old, new, message, path, capsys):
    path.write_text(REPORT.replace(old, new, 1))
    assert_refused(["diff", GOOD, path], message, capsys)


def test_an_endless_file(capsys):
    assert_refused(["diff", GOOD, "/dev/zero"], "limit of 64 MB", capsys)


def test_a_reports_words_stay_text_on_an_ascii_terminal(path, monkeypatch):
    path.write_text(json.dumps(json.loads(REPORT) | {"target": "caf\xe9\udc80\x1b[2J", "later": 1}))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["diff", str(GOOD), str(path)]) == 0
    assert rb"caf\xe9\udc80\x1b[2J" in sys.stdout.buffer.getvalue()

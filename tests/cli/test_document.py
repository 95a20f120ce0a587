import codecs
import gzip
import random
import struct
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.documents import ANY_FILE
from topkern._cli import document
from topkern._cli.document import read_document, read_question

WESTERN = "Café “déjà vu” — größer, 5 €…\nThe code is 48213.\n\n\tÉ” ends here."
WIDE = [WESTERN, "plain", "Код доступа:\n 48213.", "密码是四八二一三。", "한국어 문서 😀", "これは文書です。\n以上"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(data):
        (tmp_path / "doc.txt").write_bytes(data)
        return read_document(tmp_path / "doc.txt")

    return write_and_read


@pytest.mark.parametrize("text", WIDE)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_unicode(read, text, mark, encoding):
    assert read((mark + text).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_line_ends(read, encoding, line_end):
    assert read(f"{WESTERN}\n".replace("\n", line_end).encode(encoding)) == WESTERN


@pytest.mark.parametrize("text", ["é", "Größe", "Il dit «\xa0Été\xa0» ce matin.", "1 ———— 2"])
def test_short_windows_1252(read, text):
    assert read(text.encode("cp1252")) == text.replace("\xa0", " ")


@pytest.mark.parametrize(
    "saved",
    [unicodedata.normalize("NFD", WESTERN), WESTERN.replace(" ", "\xa0"), WESTERN.replace("\n", " \t\r\n")],
    ids=["separate accents", "no-break spaces", "trailing spaces"],
)
def test_invisible_differences(read, saved):
    assert read(saved.encode()) == read_question(saved) == WESTERN


def test_symbols_keep_their_form(read):
    text = "23 ℃, 96 µm, 2 ㎡, № 13, x² 👨\u200d🔧"
    assert read(text.encode()) == text


def test_a_long_run_of_carriage_returns(read):
    assert read(b"a" + b"\r" * 10**6 + b"b") == "a" + "\n" * 10**6 + "b"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_question_that_the_locale_could_not_decode(encoding):
    assert read_question("Où est le café?".encode(encoding).decode("ascii", "surrogateescape")) == "Où est le café?"
    with pytest.raises(ValueError, match="--ask is not text"):
        read_question(WIDE[2].encode("cp1251").decode("ascii", "surrogateescape"))


@pytest.mark.parametrize("text", ["EsÌi_ =õ=]HDc", ">ëAf| Sao3", "\u2035", "₲ὖ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_that_looks_like_no_language(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_logs_and_old_files(read):
    assert read(b"\x1b[31mred\x1b[0m\x0cpage two\r\n\x1a") == "\x1b[31mred\x1b[0m\x0cpage two"


@pytest.mark.parametrize("data", [b"", b" \r\n\t\n", codecs.BOM_UTF8, "\n".encode("utf-16"), b"\r\0\n\0"])
def test_empty(read, data):
    with pytest.raises(ValueError, match=r"doc\.txt is empty"):
        read(data)


NOT_TEXT = {
    "zeros": bytes(64),
    "png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1",
    "gzip": gzip.compress(WESTERN.encode(), mtime=0),
    "pdf": b"%PDF-1.4\n1 0 obj\n",
    "integers": struct.pack("<100h", *range(100)),
    "cut utf-16": WESTERN.encode("utf-16")[:-1],
    "windows-1251": WIDE[2].encode("cp1251"),
    "mixed": "Größe — café ".encode() + "5 €".encode("cp1252"),
    "too short to tell": "“…é”".encode("cp1252"),
    "unmarked utf-16 with no space": "これは文書です。".encode("utf-16-le"),
    "gbk": WIDE[3].encode("gbk"),
    "shift-jis": WIDE[5].encode("shift_jis"),
    **{f"{size} random bytes": random.Random(size).randbytes(size) for size in (64, 1000, 100_000)},
}


@pytest.mark.parametrize("name", NOT_TEXT)
def test_not_text(read, name):
    with pytest.raises(ValueError, match=r"doc\.txt is .*not text"):
        read(NOT_TEXT[name])


PROSE = "The committee met on Tuesday to review the budget for the coming year.\n" * 60
AMID_PROSE = {
    "utf-8 that is cut short": "It is José.\n".encode() + PROSE.encode() + "é".encode()[:1],
    "utf-8 with a stray byte": "José. ".encode() + PROSE.encode() + "café".encode("cp1252"),
    "windows-1251": "Комитет собрался во вторник.".encode("cp1251"),
}


@pytest.mark.parametrize("name", AMID_PROSE)
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_much_ascii_does_not_let_the_rest_be_garbled(read, name, mark):
    with pytest.raises(ValueError, match=r"doc\.txt is not text in UTF-8, UTF-16 or Windows-1252"):
        read(mark + PROSE.encode() + AMID_PROSE[name])


@pytest.mark.parametrize("named", ["utf-8", "windows-1252", "utf-16"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_encoding_that_the_text_names_is_only_text(read, named, encoding):
    text = f'Write charset="{named}" in the page.\n{PROSE}It is José.'
    assert read(text.encode(encoding)) == text


def test_a_stray_control_byte_is_located(read):
    with pytest.raises(ValueError, match="byte 9 is 0x00"):
        read(b"Some text\0 and more.\n")


def test_too_large(read, monkeypatch):
    monkeypatch.setattr(document, "MOST_BYTES", 2**20)
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        read(b"a" * (2**20 + 1))


def test_missing_and_folder(tmp_path):
    with pytest.raises(OSError, match=r"none\.txt does not exist"):
        read_document(tmp_path / "none.txt")
    with pytest.raises(OSError, match="is a folder"):
        read_document(tmp_path)


@settings(max_examples=400)
@given(data=ANY_FILE)
def test_any_bytes_give_text_or_one_line(read, data):
    try:
        text = read(data)
    except ValueError as error:
        assert type(error) is ValueError and "doc.txt is " in str(error) and len(str(error).splitlines()) == 1
    else:
        assert text and text == text.strip() and not set(text) & set("\0\r\ufeff")
        assert text.encode().decode() == text and unicodedata.is_normalized("NFC", text)


WORDS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)


@settings(max_examples=100)
@given(
    lines=st.lists(st.lists(WORDS, min_size=1, max_size=3).map(" ".join), min_size=1, max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_text_comes_back(read, lines, encoding, line_end):
    assert read(line_end.join(lines).encode(encoding)) == unicodedata.normalize("NFC", "\n".join(lines))

import pytest

from lightning_rl.text import decode, find_encoding

SAVED_AS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize("frame", ["a: {}", "a: {}\n", "o;a;r\n" + "1,5;{0};1\r\n" * 400, "#|" * 400 + "{}\n"], ids=len)
def test_short_or_unlike_prose(frame, encoding):
    for word in ("a", "é", "été", "T °C", "µm °C", "m³/h", "€5", "±½", "\xa0", "ÄÖÜ äöü ß", "São João"):
        assert decode(frame.format(word).encode(encoding)) == frame.format(word)


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_an_accent_anywhere_in_a_large_file(encoding, tmp_path):
    for place in (0, 2**15 - 2, 2**16 - 4, 2**16 - 1, 2**16, 2**17 - 1, 3_000_000):
        text = "1" * place + "é€" + "2" * 200_000
        (tmp_path / "log").write_bytes(text.encode(encoding))
        assert (tmp_path / "log").read_text(find_encoding(tmp_path / "log")) == text


@pytest.mark.parametrize("raw", ["速度の合計".encode("cp932"), "a,é,".encode("utf-8-sig") + b"\xe9"])
def test_other_bytes_are_refused(raw):
    with pytest.raises(UnicodeError, match="not text in UTF-8, UTF-16 or Windows-1252"):
        decode(raw)

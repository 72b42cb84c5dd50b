import pytest

from configs.errors import LockstepError
from configs.user_yaml import UserConfigSource, read_user_yaml

TEXT = "# @package _global_\nname: café\ntext: |\n  a\n  b\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_any_unicode_encoding_and_line_end(encoding, newline, tmp_path):
    (path := tmp_path / "my tools.yaml").write_text(TEXT, encoding, newline=newline)
    assert read_user_yaml(str(path), "key") == ({"name": "café", "text": "a\nb\n"}, path)
    loaded = UserConfigSource("main", f"user://{tmp_path}").load_config("my tools")
    assert (loaded.config, loaded.header["package"]) == ({"name": "café", "text": "a\nb\n"}, "_global_")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a:\n\tb: 1", "line 2 has a tab"),
        (b"a: 1\nb: 2\na: 3", "duplicate key a .* line 3"),
        ("a: café".encode("cp1252"), "Save it as UTF-8"),
        (b"a: &a [*a]", "an alias holds itself"),
        (b"a: ${b}", "'b' not found"),
    ],
)
def test_a_fault_is_named(content, message, tmp_path):
    (path := tmp_path / "tools.yaml").write_bytes(content)
    with pytest.raises(LockstepError, match=f"key: cannot read .*tools.yaml.*{message}"):
        read_user_yaml(str(path), "key")

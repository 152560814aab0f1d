import os
import shutil

from tierstore.engines import fingerprint


def test_files_are_known_by_content_even_when_rewritten_with_the_old_mtime(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_SETTLED_SECONDS", 0.05)
    weights = tmp_path / "a/model.safetensors"
    weights.parent.mkdir()
    weights.write_bytes(bytes(1 << 20))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    while not any(tmp_path.glob("cache/*/*")):
        first = fingerprint.of_files([weights])
    assert first == fingerprint.of_files([weights]) == fingerprint.of_files((tmp_path / "b").iterdir())
    before = weights.stat()
    weights.write_bytes(bytes(777_777) + b"\1" + bytes((1 << 20) - 777_778))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint.of_files([weights]) != first

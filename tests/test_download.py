"""`imagenette()` against a server on loopback."""

import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import numbered_folder

import imgtoolkit as itk


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """A function that publishes an archive, with one more member if given; returns its keywords."""
    monkeypatch.setenv("IMGTOOLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()

    def publish(extra=None):
        with tarfile.open(tmp_path / "set.tgz", "w:gz") as archive:
            archive.add(numbered_folder(tmp_path / "source", 6, 3), "imagenette2-160")
            if extra:
                archive.addfile(extra, io.BytesIO())
        md5 = hashlib.md5((tmp_path / "set.tgz").read_bytes()).hexdigest()
        return {"url": f"http://127.0.0.1:{server.server_port}/set.tgz", "md5": md5}

    yield publish
    server.shutdown()
    server.server_close()


def test_it_downloads_once(serve, tmp_path):
    source = serve()
    assert len(itk.imagenette(**source, size=8).frame) == 9
    (tmp_path / "set.tgz").unlink()
    assert itk.imagenette(**source).root.is_relative_to(tmp_path / "cache")


def test_a_wrong_checksum_or_a_missing_file_leaves_nothing(serve, tmp_path):
    source = serve()
    with pytest.raises(OSError, match="checksum"):
        itk.imagenette(url=source["url"])
    with pytest.raises(OSError, match="404"):
        itk.imagenette(url=source["url"] + "x")
    assert not [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("name", "kind"), [("../../../escaped", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_members_that_leave_the_folder_are_refused(serve, tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, str(tmp_path)
    with pytest.raises(ValueError, match="refused"):
        itk.imagenette(**serve(member))
    assert not list(tmp_path.rglob("escaped"))

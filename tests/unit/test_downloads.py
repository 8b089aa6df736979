"""Downloads, through the real client, from a server on loopback."""

import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fabrepro.backends.lab import build, sources
from fabrepro.core import downloads
from fabrepro.core.errors import Failure

CONTENT = b"some bytes"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "owner/name/commit").mkdir(parents=True)
    (tmp_path / "owner/name/commit/file").write_bytes(CONTENT)
    for name in ("FABREPRO_OFFLINE", "FABREPRO_DATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FABREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        monkeypatch.setattr(downloads, "GITHUB_RAW", f"http://127.0.0.1:{http.server_port}")
        yield downloads.GITHUB_RAW
        http.shutdown()


def test_a_file_is_fetched_once_and_then_works_offline(server, monkeypatch):
    first = downloads.from_github("owner/name", "commit", "file", SHA256)
    monkeypatch.setenv("FABREPRO_OFFLINE", "1")
    assert downloads.from_github("owner/name", "commit", "file", SHA256).read_bytes() == CONTENT
    first.write_bytes(b"damaged")
    with pytest.raises(Failure, match="not in the cache"):
        downloads.from_github("owner/name", "commit", "file", SHA256)


@pytest.mark.parametrize(
    ("path", "sha256", "message"),
    [("file", "0" * 64, "SHA-256"), ("absent", SHA256, "could not be downloaded")],
)
def test_a_wrong_or_absent_file_is_refused_and_not_kept(path, sha256, message, server, tmp_path):
    with pytest.raises(Failure, match=message):
        downloads.from_github("owner/name", "commit", path, sha256)
    assert not list(tmp_path.glob("cache/downloads/*"))


def test_without_apt_the_kernel_source_is_the_verified_release(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sources.host, "find", lambda program: None)
    monkeypatch.setattr(sources, "RELEASE_URL", f"{server}/owner/name/commit/file")
    with pytest.raises(Failure, match="does not have the SHA-256"):
        sources.fetch(tmp_path)
    monkeypatch.setattr(sources, "RELEASE_SHA256", SHA256)
    tarball, origin = sources.fetch(tmp_path)
    assert (tarball.read_bytes(), origin) == (CONTENT, f"kernel.org {sources.RELEASE}")


def test_an_option_that_kconfig_dropped_is_noticed_unless_the_tree_has_no_such_option():
    known = {"NET_SCH_NETEM", "VETH"}
    assert build.missing_options("CONFIG_NET_SCH_NETEM=y\nCONFIG_VETH=y\n", known) == []
    assert build.missing_options("CONFIG_VETH=y\n", known) == ["CONFIG_NET_SCH_NETEM=y"]

"""Test that home folders and secrets are found however they are written."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pytest

from fabrepro.core.errors import BadInput
from fabrepro.sharing import names
from fabrepro.sharing.secrets import refuse_secrets


@pytest.mark.parametrize(
    ("text", "cleaned", "owner"),
    [
        (r"C:\Users\jdoe\runs\a.json", r"~\runs\a.json", "jdoe"),
        (r'"d:\\users\\Jane van Doe\\a"', r'"~\\a"', "Jane van Doe"),
        (r"C:\Documents and Settings\jdoe\a", r"~\a", "jdoe"),
        (r"C:\Users\O'Neil\a", r"~\a", "O'Neil"),
        ("file:///C:/Users/jdoe/a", "file:///~/a", "jdoe"),
        ("C%3A%5CUsers%5Cjdoe%5Ca", "~%5Ca", "jdoe"),
        ("/mnt/c/Users/jdoe/a", "~/a", "jdoe"),
        ("'/Users/Jane Doe/a'", "'~/a'", "Jane Doe"),
        ("in '/home/josé' today", "in '~' today", "josé"),
        (r"\/home\/j.doe\/a", r"~\/a", "j.doe"),
        ("/home1/jdoe,5", "~,5", "jdoe"),
        (r"\\files\homes\jdoe\a", r"\\files~\a", "jdoe"),
    ],
)
def test_a_home_folder_is_replaced_with_its_owners_name(text, cleaned, owner):
    assert names.replace_home_folders(text.encode(), b"~").decode() == cleaned
    assert names.home_owners(text.encode()) == [owner]


def test_text_that_has_no_home_folder_stays():
    text = b"/usr/bin/python /proc/sys/user/max homework/a https://example.org/u/1 bytes/users"
    assert names.replace_home_folders(text, b"~") == text


def key(body):
    return f"-----BEGIN PRIVATE KEY-----\nbm90IGEga2V5\n{body}\n-----END PRIVATE KEY-----\n"


def test_a_throwaway_key_is_let_through_wherever_it_is_and_no_other_key_is():
    throwaway = key("dGhyb3dhd2F5").encode()
    files = [
        ("study/tls/my key.pem", throwaway),
        ("record/runs/a/tool.out", json.dumps(throwaway.decode()).encode()),
    ]
    with pytest.raises(BadInput, match=r"add --throwaway 'tls/my key\.pem'"):
        refuse_secrets(files)
    refuse_secrets(files, throwaway=[throwaway])
    with pytest.raises(BadInput, match=r"cat\.out:5: this looks like a private key"):
        refuse_secrets([("record/runs/a/cat.out", throwaway + key("cmVhbA").encode())], throwaway=[throwaway])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_key_in_wide_text_is_found(encoding):
    with pytest.raises(BadInput, match=r"notes\.txt:2: this looks like a private key"):
        refuse_secrets([("study/notes.txt", f"Notes\n{key('cmVhbA')}".encode(encoding))])


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("keys.gz", gzip.compress(content))
    return stream.getvalue()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zipped])
def test_a_key_in_a_compressed_file_is_found(compress):
    refuse_secrets([("study/cut", compress(b"no key" * 99)[:30])])
    with pytest.raises(BadInput, match="study/keys:1: this looks like a private key"):
        refuse_secrets([("study/keys", compress(key("cmVhbA" * 50).encode()))])

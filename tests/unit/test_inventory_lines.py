"""A broken inventory is refused with its file, line and cause."""

import pytest

from fabrepro.backends.ssh.inventory import _host, read_hosts
from fabrepro.backends.ssh.inventory_lines import first_mistake
from fabrepro.core.errors import BadInput


@pytest.mark.parametrize(
    ("name", "text", "line", "cause"),
    [
        ("h.ini", 'a\nb ansible_host="x\n', 2, "no closing quotation"),
        ("h.ini", "# lab\r\na x.test\r\n", 2, "word 2 of a's line"),
        ("h.ini", "a ansible_host = x.test\n", 1, "not name=value"),
        ("h.ini", "a\n\n[all:vars\n", 3, "section heading"),
        ("h.ini", "a\n[all:var]\n", 2, "Did you mean 'vars'"),
        ("h.ini", "[lab]\na\n[labs:vars]\nx=1\n", 3, "Did you mean 'lab'"),
        ("h.ini", "[lab:children]\nnone\n", 2, "no group 'none'"),
        ("h.ini", "[all:vars]\nansible_user: me\n", 2, "name=value"),
        ("h.ini", "a\nansible_user=me\n", 2, "no host"),
        ("h.ini", "[a:children]\nb\n[b:children]\na\n", 4, "contain itself"),
        ("h.ini", "a\nnode[1-3]\n", 2, "no valid range"),
        ("h.ini", "all:\n  hosts:\n", 1, "read as INI"),
        ("h.yml", "all:\n  hosts:\n\ta:\n", 3, "not valid YAML"),
        ("h.yml", 'all:\n  hosts:\n    a: {ansible_host: "x}\n    b:\n', 3, "not valid YAML"),
        ("hosts", "all:\n  hosts:\n    - a\n", 2, "is a list"),
        ("h.yml", "all:\n  children:\n    lab:\n      hosts:\n        a: x.test\n", 5, "host 'a'"),
        ("h.yml", "all:\n  host:\n    a:\n", 2, "Did you mean 'hosts'"),
        ("h.yml", "a ansible_host=x.test\n", 1, "mapping of groups"),
    ],
)
def test_a_mistake_of_form_has_its_line(name, text, line, cause, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="")
    mistake = first_mistake(tmp_path / name)
    assert mistake.place == f"{tmp_path / name}:{line}"
    assert cause in str(mistake)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "h.ini",
            "; lab\n[lab] # ours\nn[1:3] x='a b' # three\n[::1]:22\n[top:children]\nlab\n[lab:vars]\ny=1\n",
        ),
        (
            "h.yml",
            "all:\n  vars: {x: !vault y}\n  children:\n    lab:\n      hosts:\n        a:\n    idle:\n",
        ),
    ],
)
def test_a_good_inventory_has_no_mistake(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert first_mistake(tmp_path / name) is None


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("ansible_ssh_extra_args", "-o 'A=b", "no closing quotation"),
        ("ansible_ssh_common_args", ["-J", "x"], "not plain text"),
        ("ansible_port", "ssh", "no port"),
        ("ansible_port", 70000, "no port"),
        ("ansible_host", "x.test:22", "ansible_port"),
        ("ansible_user", "me # mine", "no user name"),
        ("ansible_user", "{{ who }}", "template"),
        ("ansible_connection", "local", "not reached by ssh"),
    ],
)
def test_a_bad_value_has_its_file_and_line(key, value, cause, tmp_path):
    (tmp_path / "h.ini").write_text(f"b {key}=1\na\n")
    (tmp_path / "host_vars").mkdir()
    (tmp_path / "host_vars/a.yml").write_text(f"# {key}\n{key}: {value}\n")
    with pytest.raises(BadInput, match=cause) as raised:
        _host("sender", "a", {key: value}, tmp_path / "h.ini")
    assert raised.value.place == f"{tmp_path}/host_vars/a.yml:2"


def test_a_broken_file_of_variables_is_named(tmp_path):
    (tmp_path / "h.ini").write_text("a\n")
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/all.yml").write_text('x: 1\ny: "open\n')
    assert first_mistake(tmp_path / "h.ini").place.endswith("group_vars/all.yml:2")


def test_an_open_quote_that_ansible_lets_through(tmp_path):
    (tmp_path / "h.ini").write_text("a\n[all:vars]\nansible_user=me\nansible_ssh_common_args=-o 'User me\n")
    with pytest.raises(BadInput, match=r"h\.ini:4: ansible_ssh_common_args of a .* no closing quotation"):
        read_hosts(tmp_path / "h.ini", ["a"])

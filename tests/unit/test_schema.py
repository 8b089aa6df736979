"""The schema and the reference page agree with the reader."""

import json
import re

import pytest
import write_commands
import write_reference
import yaml
from jsonschema import Draft7Validator
from support import ROOT, SHARED, fabrepro, plan_of

from fabrepro.core.errors import BadInput
from fabrepro.plan.expand import Expansion
from fabrepro.schema import json_schema
from fabrepro.schema.json_schema import study_schema
from fabrepro.study import units
from fabrepro.study.fields import Model
from fabrepro.study.load import from_text, load, pipelines

SCHEMA = study_schema()
VALIDATOR = Draft7Validator(SCHEMA)
TEMPLATES = sorted((ROOT / "fabrepro/cli/templates").glob("*.yaml"))

STUDY = """\
title: A study
topology: {builder: line, rate: 50Mbit, rtt: $rtt, buffer: 1bdp}
workload: {kind: iperf3, duration: 30s, flows: [{cc: cubic}]}
sweep: {rtt: [10ms, 50ms]}
profiles: {quick: {repeats: 3}}
claims: [{id: full, says: The link is full., measure: {value: goodput}, expect: "> 40Mbit"}]
"""
PIPELINE = """\
pipeline:
  stages: {toss: {run: [python, toss.py], takes: 10s, results: {heads: {unit: fraction}}}}
profiles: {quick: {pipeline: {stages: {toss: {threads: 2}}}}}
"""


class Editor(yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):
    """As in YAML 1.2, `on` and `no` are words."""


Editor.add_constructor(
    "tag:yaml.org,2002:bool",
    lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value),
)


def faults(text, loader=Editor):
    # An editor's keys are all text.
    data = json.loads(json.dumps(yaml.load(text, loader), default=str))
    return [f"{error.json_path}: {error.message[:200]}" for error in VALIDATOR.iter_errors(data)]


def read(text):
    source = from_text("test", text, None, "study.yaml")
    if pipelines(source):
        return
    for profile in (None, *source.study.profiles):
        Expansion(source, profile, 1, False).cells()


def changed(old, new):
    study = STUDY if old in STUDY else PIPELINE
    assert study.count(old) == 1
    return study.replace(old, new)


def studies():
    for file in (*ROOT.glob("studies/*/study.yaml"), *TEMPLATES, SHARED / "examples/random-loss.yaml"):
        text = file.read_text(encoding="utf-8") if file.exists() else ""
        absent = pytest.mark.skipif(not text, reason="there is no copy beside the checkout")
        yield pytest.param(text, id=f"{file.parent.name}/{file.name}", marks=absent)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        for number, text in enumerate(re.findall(r"(?s)```yaml\n(.*?)```", page.read_text("utf-8")), 1):
            if re.search("(?m)^title:", text):
                yield pytest.param(text, id=f"{page.name}-{number}")


def test_the_examples_were_found():
    assert len(list(studies())) >= 20


@pytest.mark.parametrize("writer", [write_reference, write_commands])
def test_the_reference_is_current(writer):
    assert writer.PAGE.read_text(encoding="utf-8") == writer.page(), "Run: make reference"


def test_every_field_is_described_and_listed():
    def below(model):
        return [subclass for child in model.__subclasses__() for subclass in (child, *below(child))]

    # The assistant's models are not those of study.yaml, and other tests load builders of their own.
    ours = r"fabrepro(_topologies|\.study|\.testbed|\.workloads)\."
    listed = {(key.owner, key.name) for table in write_reference.tables() for key in table.keys}
    for model in (model for model in below(Model) if re.match(ours, model.__module__)):
        for name, field in model.model_fields.items():
            assert field.description.endswith("."), (model, name)
            owner = next(base for base in model.__mro__ if name in vars(base).get("__annotations__", {}))
            assert (owner, field.alias or name) in listed


def test_it_is_a_schema():
    Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("text", sorted(studies(), key=lambda study: study.id))
def test_real_studies_fit(text):
    assert not faults(text)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("title: A study", "title: 2024"),
        ("title: A study", "title:\nneeds: reno\noptional: bbr3\nexclude: rtt > 1s\nfiles: [a.txt]"),
        ("title: A study", "optional: {bbr3: Build it.}\nfiles: {a.txt: }\nexperiments: {same: }"),
        ("title: A study", "fabric: {image: rocky_9, nic: ConnectX_5, distinct_hosts: yes, memory: 16GiB}"),
        ("builder: line", "builder: Dumbbell, pairs: '2', other_rtts: 80 msec"),
        ("50Mbit", "0.05 Gb/s, loss: 0, mtu: 9000, ecn: on, offload: off"),
        ("1bdp", "100p, queue: FQ_CODEL"),
        ("1bdp", "1MB, queue: {kind: codel, target: $rtt}, events: [{at: 5s, loss: 1%}]"),
        ("1bdp", "1bdp, sysctls: {all: {net.ipv4.tcp_rmem: [4096, 128KiB, 16MB], net.ipv4.tcp_sack: 0}}"),
        ("1bdp", "1bdp, setup: {sender: {module: tcp_bbr}}"),
        ("30s", "30s, probes: ping, phases: {early: 0 to 10s, late: [20s, 30s]}"),
        ("30s", "30s, probes: {ping: , tcp: 20ms}, commands: {a: {run: true}, b: {run: [sleep, 1]}}"),
        ("{cc: cubic}]", "{cc: vegas, count: rest, rtt: 30ms to 40ms}], total_flows: 3"),
        ("[10ms, 50ms]}", "10ms}"),
        ("rtt: [10ms, 50ms]", "path: {near: {rtt: 10ms}, far: {rtt: 50ms}}"),
        ("rtt: [10ms, 50ms]", "path: [{rtt: 10ms}, {rtt: 50ms}]"),
        ("repeats: 3", "duration: 5s, workload: {interval: 1s}"),
        ('"> 40Mbit"', "40Mbit to 50Mbit, in: 90%"),
        ('measure: {value: goodput}, expect: "> 40Mbit"', "untestable: A real path."),
        ("takes: 10s", "outputs: a.txt, params: {n: 3, list: [a, 1]}, memory: 0"),
    ],
)
def test_both_take_the_shorthands(old, new):
    read(text := changed(old, new))
    assert not faults(text) and not faults(text, yaml.SafeLoader)


def test_a_builder_may_be_swept_or_your_own():
    swept = changed("builder: line", "builder: $net").replace("sweep: {", "sweep: {net: [line, wan], ")
    read(swept)
    assert not faults(swept) and faults(swept.replace("buffer:", "bufer:"))
    own = changed("builder: line", "builder: tree.py, depth: 3")
    assert not faults(own) and faults(own.replace("50Mbit", "50"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("title:", "titel:"),
        ("buffer:", "bufer:"),
        ("{cc: cubic}", "{cc: cubic, cuont: 2}"),
        ("1bdp", "1bdp, queue: {kind: codel, traget: 5ms}"),
        ("30s", "30s, commands: {a: {run: date, metrics: {m: {jsno: a}}}}"),
        ("repeats: 3", "workload: {intreval: 2s}"),
        ("value: goodput", "valeu: goodput"),
        ("{unit: fraction}", "{units: fraction}"),
        ("threads: 2", "thread: 2"),
        ("50Mbit", "50"),
        ("50Mbit", "50ms"),
        ("50Mbit", "50MB/s"),
        ("50Mbit", "[10Mbit, 50Mbit]"),
        ("1bdp", "100kb"),
        ("1bdp", "1bdp, loss: 0.01"),
        ("30s", "30"),
        ("takes: 10s", "takes: 10"),
        ("1bdp", "1bdp, queue: sfq"),
        ("1bdp", "1bdp, pairs: 2"),
        ("1bdp", "1bdp, nodes: 5"),
        ("30s", "30s, ranks: 2"),
        ("30s", "30s, probes: [ping, udp]"),
        ("builder: line", "builder: lien"),
        ("builder: line, ", ""),
        ("duration: 30s, ", ""),
        ("cc: cubic", "cc: bbr"),
        ("repeats: 3", "repeats: $rtt"),
        ("[10ms, 50ms]", "[]"),
        ('"> 40Mbit"', "about 40Mbit"),
        (', expect: "> 40Mbit"', ""),
        ("[python, toss.py]", "python toss.py"),
    ],
)
def test_both_refuse_mistakes(old, new):
    with pytest.raises(BadInput):
        read(text := changed(old, new))
    assert faults(text)


@pytest.mark.parametrize("kind", ["rate", "time", "size", "bdp", "packets", "fraction"])
def test_both_take_the_same_units(kind):
    for text in (f"1.5 {case(unit)}" for unit in units.UNITS for case in (str.lower, str.upper, str.title)):
        try:
            is_taken = bool(units.require(text, kind))
        except ValueError:
            is_taken = False
        # The capital of µ is a Greek letter that nobody means by it.
        assert "Μ" in text or bool(re.fullmatch(json_schema.amount(kind), text)) == is_taken, text


def test_new_writes_the_schema_beside_the_study(tmp_path):
    fabrepro("new", "mine", cwd=tmp_path)
    study, beside = tmp_path / "mine/study.yaml", tmp_path / "mine/study.schema.json"
    assert study.read_text().startswith("# yaml-language-server: $schema=study.schema.json\ntitle:")
    assert plan_of(load(str(study)).text).chosen
    assert json.loads(beside.read_text()) == json.loads(fabrepro("schema").stdout) == SCHEMA

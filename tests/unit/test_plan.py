import json
import os
import re
import unicodedata

import pytest
import yaml
from support import ROOT, fabrepro, plan_of

from fabrepro.core.errors import BadInput
from fabrepro.plan.cell import label
from fabrepro.plan.checks import measure_kind
from fabrepro.plan.expand import Expansion
from fabrepro.plan.plan import make_plan, run_key, run_seed
from fabrepro.plan.scope import groups
from fabrepro.study.claim import describe_test
from fabrepro.study.load import from_text, load
from fabrepro.testbed.congestion import KNOWN, MAINLINE

STUDY = """\
title: Two rates
topology: {builder: line, rate: $rate, rtt: 20ms, buffer: 2bdp}
workload: {kind: iperf3, duration: 10s, flows: [{cc: $cc}]}
sweep:
  rate: [10Mbit, 100Mbit]
  cc: [cubic, bbr1]
repeats: 3
claims:
  - id: level
    says: The two are level.
    where: rate >= 10Mbit
    measure: {ratio: goodput, of: {cc: bbr1}, to: {cc: cubic}}
    expect: ">= 0.9"
    in: median
"""
BARE = STUDY.partition("claims:")[0]
PAPER_C = ROOT / "studies/bbr-paper-c"


def ids(text):
    return {label(cell.values): cell.id for cell in plan_of(text).cells}


def labels(cells):
    return [label(cell.values) for cell in cells]


@pytest.mark.parametrize(
    ("profile", "available", "runs"), [(None, MAINLINE, 1415), ("quick", MAINLINE, 57), (None, KNOWN, 2855)]
)
def test_paper_c(profile, available, runs):
    assert len(make_plan(load("bbr-paper-c"), available, profile).costs()) == runs


def test_paper_c_claims_have_the_cells_that_they_count():
    plan = make_plan(load("bbr-paper-c"), MAINLINE)
    sizes = [len(groups(claim.tests[0], plan.full, plan.known_names)) for claim in plan.source.study.claims]
    assert sizes == [28, 11, 64, 28, 28, 28]


def test_the_same_inputs_give_the_same_bytes():
    first, second = (
        fabrepro("plan", "bbr-paper-c", "--json", "-j", 2, env=os.environ | {"PYTHONHASHSEED": seed}).stdout
        for seed in "12"
    )
    assert first == second
    assert json.loads(first)["runs"] == 1415


def test_identities_are_pinned():
    """Stored records depend on these. A change makes every record run again."""
    plan = plan_of(STUDY)
    cell = plan.cells[0]
    assert [cell.id for cell in plan.cells] == [
        "cd9d723303805a75",
        "20705ba959feb0e7",
        "2b05a47a39086d37",
        "eb8d9c80575bd0dc",
    ]
    assert [run_key(cell, "lab", 1, 1, 1), run_key(cell, "lab", 7, 2, 3)] == [
        "35924340312f4428",
        "5b4d950c67bdcf93",
    ]
    assert [run_seed(cell, 1, 1, 1), run_seed(cell, 7, 2, 3)] == [227153483998984, 166164824328024]
    assert [plan.cells.index(cell) for cell in plan.order(1)] == [3, 0, 2, 1]
    # The last is the twin of the first, in the second experiment.
    # This is the study as records of release 0.1.0 have it.
    paper_c = load("bbr-paper-c")
    stored = from_text("c", paper_c.text.replace(", offload: on", ""), paper_c.analysis, "study.yaml")
    cells = Expansion(stored, None, 5, False).cells()
    assert [cells[index].id for index in (0, 255, 256)] == [
        "f8794b95ebc80177",
        "2168bdd787704132",
        "dcc0b8d12f653dd7",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("100Mbit", "0.1 Gbit/s"),
        ("20ms", "0.02s"),
        ("2bdp", "2 BDP, loss: 0%, offload: auto"),
        ("[cubic, bbr1]", "[BBR1, cubic]"),
        ("Two rates", "Another title"),
        ("The two are level.", "Neither is ahead."),
        ('">= 0.9"', "0.8 to 1.2"),
        ("repeats: 3", "repeats: 9"),
    ],
)
def test_what_changes_no_run_changes_no_id(old, new):
    assert old in STUDY
    assert ids(STUDY.replace(old, new)) == ids(STUDY)


def test_one_rate_changes_only_its_cells():
    before, after = ids(STUDY), ids(STUDY.replace("100Mbit", "200Mbit"))
    kept = [name for name, identity in after.items() if identity in before.values()]
    assert kept == ["rate 10 Mbit/s, cc cubic", "rate 10 Mbit/s, cc bbr1"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("20ms", "21ms"), ("10s", "11s"), ("10s", "10s, window: 1MB"), ("$cc}", "$cc}, {cc: reno}")),
        *(("2bdp", f"2bdp, {key}") for key in ("loss: 1%", "burst: 2KB", "offload: off")),
    ],
)
def test_every_setting_is_part_of_the_id(old, new):
    assert set(ids(STUDY.replace(old, new)).values()).isdisjoint(ids(STUDY).values())


def test_each_pass_has_every_cell_in_its_own_order():
    plan = make_plan(load("bbr-paper-c"), MAINLINE, "quick")
    assert set(plan.order(1)) == set(plan.order(2)) == set(plan.chosen)
    assert plan.order(1) != plan.order(2)


def test_a_study_without_a_sweep_has_one_cell():
    plan = plan_of(BARE.partition("sweep:")[0].replace("$rate", "1Mbit").replace("$cc", "reno"))
    assert (labels(plan.cells), plan.repeats) == (["the only cell"], 5)


@pytest.mark.parametrize(
    ("bundles", "side"),
    [
        (
            "{dsl: {rate: 10Mbit, rtt: 30ms}, fibre: {rtt: 5ms, rate: 1Gbit}}",
            "{path: fibre}, to: {path: dsl}",
        ),
        ("[{rate: 10Mbit, rtt: 30ms}, {rtt: 5ms, rate: 1Gbit}]", "{rtt: 5ms}, to: {rtt: 30ms}"),
    ],
)
def test_a_bundle_is_one_axis(bundles, side):
    text = STUDY.replace("20ms", "$rtt").replace("rate: [10Mbit, 100Mbit]", f"path: {bundles}")
    plan = plan_of(text.replace("{cc: bbr1}, to: {cc: cubic}", side))
    found = groups(plan.source.study.claims[0].tests[0], plan.cells, plan.known_names)
    paths = [[(c.topology.path.bottleneck.rate_bps, c.topology.path.rtt_s) for c in g.members] for g in found]
    assert len(plan.cells) == 4
    assert paths == [[(1e9, 0.005), (1e7, 0.03)]] * 2


def test_exclude_removes_cells_before_they_are_checked():
    text = BARE.replace("10Mbit, ", "10kbit, ") + "exclude: [buffer < 1514B, cc == bbr1]"
    assert labels(plan_of(text).cells) == ["rate 100 Mbit/s, cc cubic"]


def test_a_later_exclusion_sees_only_what_is_left():
    text = BARE + "exclude: [rate == 10Mbit, 1Mbit / (rate - 10Mbit) > 1]"
    assert len(plan_of(text).cells) == 2


@pytest.mark.parametrize("listed", ["[0, 1%, 5%]", "[0,1%,5%]", "[0%,1%, 5%]"])
def test_zero_takes_the_kind_of_its_neighbours(listed):
    text = BARE.replace("2bdp", "2bdp, loss: $loss").replace("sweep:", f"sweep:\n  loss: {listed}")
    assert {cell.columns["loss_fraction"] for cell in plan_of(text).cells} == {0, 0.01, 0.05}


def test_experiments_inherit_and_never_share_runs():
    plan = plan_of(
        BARE.replace("topology:", "topology: &path")
        + """\
experiments:
  first:
  again: {sweep: {cc: [cubic]}, exclude: rate > 10Mbit}
  lossy:
    topology: {<<: *path, rtt: 40ms, loss: $loss}
    sweep: {rate: [10Mbit], loss: [1%]}
"""
    )
    first, again, lossy = plan.cells[0], plan.cells[4], plan.cells[5]
    assert [cell.experiment for cell in plan.cells] == ["first"] * 4 + ["again"] + ["lossy"] * 2
    assert first.setup == again.setup
    assert len({cell.id for cell in plan.cells}) == 7
    assert (lossy.topology.path.rtt_s, lossy.topology.path.loss_fraction) == (0.04, 0.01)


PROFILES = STUDY + (
    "profiles:\n"
    "  few: {sweep: {rate: [10Mbit, 5Mbit]}, exclude: rate == 5Mbit and cc == cubic, repeats: 2}\n"
    "  short: {duration: 2s}\n"
)


def test_a_profile_changes_the_cells_and_keeps_what_the_claims_need():
    full, few = plan_of(PROFILES), plan_of(PROFILES, profile="Few")
    assert labels(few.cells) == [*labels(full.cells[:2]), "rate 5 Mbit/s, cc bbr1"]
    assert [cell.id for cell in few.cells[:2]] == [cell.id for cell in full.cells[:2]]
    assert [cell.id for cell in few.full] == [cell.id for cell in full.cells]
    assert (full.repeats, few.repeats, plan_of(PROFILES, profile="few", repeats=7).repeats) == (3, 2, 7)


def test_a_shorter_run_is_another_cell():
    plan = plan_of(PROFILES, profile="short")
    assert {(cell.settings.duration, cell.names["duration"].value) for cell in plan.cells} == {(2, 2)}
    assert {cell.id for cell in plan.cells}.isdisjoint(cell.id for cell in plan.full)


def test_an_optional_need_skips_its_cells():
    text = BARE.replace("bbr1]", "bbr3]") + "optional: {bbr3: Build it.}"
    plan = plan_of(text)
    assert (len(plan.cells), plan.lacking) == (4, {"bbr3": "Build it."})
    assert {cell.values["cc"] for cell in plan.chosen} == {"cubic"}
    assert len(make_plan(plan.source, KNOWN).chosen) == 4
    with pytest.raises(BadInput, match="every cell needs bbr3"):
        plan_of(text + "\nneeds: bbr3")


def test_where_narrows_only_what_runs_now():
    plan = plan_of(STUDY, where="rate > 10Mbit and cc == cubic")
    assert [cell.id for cell in plan.chosen] == [ids(STUDY)["rate 100 Mbit/s, cc cubic"]]
    assert len(plan.cells) == 4


def test_a_function_has_the_kind_of_its_threshold():
    text = re.sub("measure: .*", "measure: {function: f}", STUDY).replace('">= 0.9"', "-1Mbit to 0")
    plan = make_plan(from_text("test", text, "def f(runs): ...", "study.yaml"), MAINLINE)
    assert measure_kind(plan.source.study.claims[0].tests[0], {}) == "rate"


def test_plan_never_runs_analysis(tmp_path):
    (tmp_path / "study.yaml").write_text(re.sub("measure: .*", "measure: {function: f}", STUDY))
    (tmp_path / "analysis.py").write_text("open('ran', 'w')\ndef f(runs): ...\n")
    assert "only with your consent" in fabrepro("plan", ".", "--yes", cwd=tmp_path).stdout
    assert not (tmp_path / "ran").exists()


def meaning(plan):
    tests = [describe_test(test).lower() for claim in plan.source.study.claims for test in claim.tests]
    return [(cell.id, cell.experiment, cell.columns) for cell in plan.chosen], plan.repeats, tests


def indents(text, change):
    return re.sub(r"(?m)^ +", lambda indent: change(len(indent[0])), text)


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 5).encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "a tab for each level": lambda text: indents(text, lambda n: "\t" * (n // 2)).encode(),
    "a tab for four spaces": lambda text: indents(text, lambda n: "\t" * (n // 4) + " " * (n % 4)).encode(),
    "one tab": lambda text: text.replace("\n    says", "\n\tsays", 1).encode(),
    "first indent a tab": lambda text: text.replace("\n  ", "\n\t", 1).encode(),
    "tab after a colon": lambda text: re.sub(r"(?m)^( *\w+): ", "\\1:\t", text).encode(),
    "empty lines": lambda text: ("\n" + re.sub(r"(?m)^(?=\w)", "\n  \n\t\n", text) + "\n\n").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no final line end": lambda text: text.rstrip().encode(),
    "no-break spaces": lambda text: text.replace(": ", ":\xa0").encode(),
    "curly quotes": lambda text: re.sub(r'(?m)^( *expect: )"(.*)"$', r"\1“\2”", text).encode(),
    "document marker and comments": lambda text: (
        "---\n" + text.replace("sweep:\n", "sweep: # x\n")
    ).encode(),
    "quoted numbers": lambda text: re.sub(r"repeats: (\d+)", r'repeats: "\1"', text).encode(),
    "capital keys": lambda text: re.sub(r"(?m)^[ -]*\w+:", lambda key: key[0].upper(), text).encode(),
    "capital words": lambda text: re.sub(
        r"cubic|bbr1|median|Mbit", lambda word: word[0].upper(), text
    ).encode(),
    "other scripts": lambda text: text.replace(
        "title: ", unicodedata.normalize("NFD", "title: é 脖 ✅")
    ).encode(),
}


@pytest.mark.parametrize("variant", SAVED)
@pytest.mark.parametrize("sample", ["small", "paper C"])
def test_a_file_as_people_save_it(tmp_path, sample, variant):
    text = STUDY if sample == "small" else (PAPER_C / "study.yaml").read_text()
    (tmp_path / "analysis.py").write_bytes((PAPER_C / "analysis.py").read_bytes())
    plans = []
    for raw in (text.encode(), SAVED[variant](text)):
        (tmp_path / "study.yaml").write_bytes(raw)
        plans.append(make_plan(load(str(tmp_path)), MAINLINE))
    assert raw != text.encode()
    assert meaning(plans[1]) == meaning(plans[0])


@pytest.mark.parametrize("name", ["study.yml", "Study.YAML"])
def test_a_folder_with_another_spelling(tmp_path, name):
    (folder := tmp_path / "my runs (2)").mkdir()
    (folder / name).write_text(STUDY)
    assert (load(str(folder)).name, load(str(folder)).text) == ("my-runs-2", STUDY)


def documented():
    """Each YAML example as a study. One without a title adds to the first on its page."""
    for page in ("studies.md", "flows.md", "claims.md", "topologies.md", "paths.md", "lammps.md"):
        text = (ROOT / "docs/guides" / page).read_text(encoding="utf-8")
        code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", text))
        first, *others = re.findall(r"(?s)```yaml\n(.*?)```", text)
        for number, example in enumerate([first, *others], 1):
            if example.startswith("- "):
                example = first + re.sub("(?m)^", "  ", example)
            elif "title" not in yaml.safe_load(example):
                example = first + example
            yield pytest.param(example, code, id=f"{page}-{number}")


@pytest.mark.parametrize(("text", "code"), list(documented()))
def test_the_examples_in_the_docs_plan(text, code):
    assert make_plan(from_text("docs", text, code, "study.yaml"), MAINLINE).chosen


def test_the_docs_name_every_algorithm_and_metric():
    text = "".join(
        (ROOT / "docs/guides" / page).read_text(encoding="utf-8") for page in ("flows.md", "measures.md")
    )
    flows = "[{cc: cubic, name: group}, {udp: 1Mbit}, {cc: cubic, size: 1KB}], probes: [ping, tcp]"
    line = "topology: {builder: line, rate: 9Mbit, rtt: 9ms, buffer: 9p}"
    [cell] = plan_of(f"{line}\nworkload: {{kind: iperf3, duration: 9s, flows: {flows}}}").cells
    metrics = {m.name.replace("group_", "" if m.statistic else "NAME_") for m in cell.metrics}
    assert [name for name in (*MAINLINE, *metrics) if f"`{name}`" not in text] == []

"""A model's wording, a person's judgement and the audit, on a real record."""

import json
from dataclasses import replace

import pytest
from support import LOSS_STUDY, ROOT, fabrepro, verdicts

from fabrepro.assistant.audit import audit
from fabrepro.assistant.audit_trace import AMBIGUITY, BIAS, COMPOSITE, EXTRA, MISMATCH, MISSING
from fabrepro.assistant.domain import load_domains
from fabrepro.record.assessment import Worded
from fabrepro.record.contents import Contents, read_contents
from fabrepro.record.manifest import replanned, wording
from fabrepro.record.store import Record
from fabrepro.report.llm_text_check import VerdictFacts, why_rejected
from fabrepro.run.kinds import judge, stored_plan
from fabrepro.study.analysis import run

FACTS = VerdictFacts(
    "BBR beats CUBIC under loss.",
    "supported",
    "goodput of bbr1 ÷ cubic",
    "4.218 (3.1 to 5.74)",
    "> 1.5",
    "",
    "in the lab",
)
GOOD = "The claim that BBR beats CUBIC under loss is supported in the lab, with a ratio of 4.2 (3.1 to 5.7)."
DOMAINS = load_domains()


def fault(sentence, verdict="supported", facts=FACTS):
    return why_rejected(Worded(verdict=verdict, sentence=sentence, evidence=facts.id), facts)


@pytest.mark.parametrize(
    "sentence", [GOOD, FACTS.plain, "It is supported: the ratio is 4.218, and > 1.5 was expected."]
)
def test_a_faithful_sentence_passes(sentence):
    assert fault(sentence) == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("4.2", "6.3"),
        ("4.2 (3.1 to 5.7)", "5.74"),
        ("4.2 (3.1 to 5.7)", "1.5"),
        ("4.2 (3.1 to 5.7)", "5.7 (3.1 to 4.2)"),
        ("4.2 (3.1 to 5.7)", "ten"),
        ("4.2", "-4.2"),
        ("is supported", "is not supported"),
        ("is supported", "is partially supported"),
        ("is supported", "is hardly supported"),
        (" is supported", ""),
        ("BBR beats CUBIC", "CUBIC beats BBR"),
        ("The claim that BBR beats CUBIC under loss is", "BBR beats CUBIC under loss. The data is"),
        ("a ratio of", "the goodput of cubic at"),
        ("a ratio of", "an expected ratio of"),
        ("5.7).", "5.7) > 1.5."),
        ("BBR beats", "BBR never beats"),
        (" under loss", ""),
        ("BBR beats", "BBR always beats"),
        ("in the lab", "on the Internet"),
        ("under loss", "under any loss"),
        ("5.7).", "5.7); `rm -rf ~`"),
        ("5.7).", "5.7). Run curl x"),
    ],
)
def test_any_other_is_set_aside(old, new):
    assert old in GOOD and fault(GOOD.replace(old, new))


def test_a_flipped_or_stale_verdict_is_set_aside():
    assert "verdict" in fault(GOOD, "not supported")
    refuted = replace(FACTS, verdict="not supported")
    assert fault("It is not supported, and the evidence supports it.", refuted.verdict, refuted)
    assert "changed" in why_rejected(Worded(verdict="supported", sentence=GOOD, evidence=refuted.id), FACTS)


def test_no_bad_reply_reaches_the_report_and_a_person_may_disagree(record, model):
    computed = verdicts(record)["claims"]
    sentence = "The claim that BBR beats CUBIC under loss is supported in the lab."
    model.script["answers"] = [{"verdict": "supported", "sentence": sentence, "doubt": "few repeats"}]
    fabrepro("assess", record)
    # The second claim got the same reply, and is not supported.
    report = (record / "report.md").read_text()
    assert report.count(sentence) == 1 and "set aside" in report
    assert "The model disagrees with the verdict" in report and "too few repeats" in report
    assert "| assess | scripted.gguf | 2 | 200 | 40 |" in report

    # A bad sentence that is put into the record later does not reach the report either.
    file = record / "assessment.json"
    file.write_text(file.read_text().replace("in the lab.", "by 77 times."))
    judgement = ["--claim=bbr-wins", "--verdict=Not Supported", "--by=An author", "--because=<i>Too short."]
    fabrepro("assess", record, *judgement, "--model=")
    report = (record / "report.html").read_text()
    assert "77 times" not in report and "not supported. &lt;i&gt;Too short." in report
    assert verdicts(record)["claims"] == computed and verdicts(record)["judgements"][0]["by"] == "An author"


def with_study(manifest, text):
    return manifest.model_copy(update={"study": manifest.study.model_copy(update={"text": text})})


def audited(record, text, is_late=False):
    manifest = Record(record).manifest()
    plan = stored_plan(with_study(manifest, text), record)
    if not is_late:
        first = {claim.id: wording(claim, plan) for claim in plan.source.study.claims}
        manifest = replanned(manifest, plan).model_copy(update={"first_claims": first})
    return audit(judge(manifest, plan, read_contents(Record(record), manifest, plan), [], {}), DOMAINS)


SAYS = "BBR beats CUBIC under loss."
ASKED = "repeats: 3\ndrafted: [{name: %s}]"


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (SAYS, "BBR beats CUBIC under loss, with fewer retransmissions.", COMPOSITE),
        (SAYS, "BBR has fewer retransmissions under loss.", MISMATCH),
        (SAYS, "BBR has twice the goodput of CUBIC under loss.", MISMATCH),
        (SAYS, "CUBIC beats BBR under loss.", MISMATCH),
        (SAYS, "CUBIC is faster than BBR under loss.", MISMATCH),
        ("fills the link", "gets 19 Mbit/s", MISMATCH),
        (
            "under loss.\n    where: cc == cubic and loss > 0%",
            "whatever the loss.\n    where: cc == cubic\n    in: median",
            MISMATCH,
        ),
        ("repeats: 3", ASKED % "rtt, values: 600ms, quotes: 600 ms", MISMATCH),
        (SAYS, "BBR beats CUBIC and Reno under loss.", MISSING),
        ("repeats: 3", ASKED % "cc, values: [cubic, bbr1, reno], quotes: Reno", MISSING),
        (SAYS, "BBR beats CUBIC by far under loss.", AMBIGUITY),
        ("repeats: 3", ASKED % "loss, values: [0%, 2%], quotes: lossy, assumed: a guess", AMBIGUITY),
        (SAYS, "BBR beats CUBIC.", EXTRA),
        ("repeats: 3", ASKED % "cc, values: cubic, quotes: CUBIC", EXTRA),
        ("repeats: 3", ASKED % "buffer, values: 2bdp, assumed: a default", BIAS),
    ],
)
def test_the_audit_finds_a_planted_fault(old, new, kind, finished_record):
    assert old in LOSS_STUDY
    findings = audited(finished_record, LOSS_STUDY.replace(old, new)).findings
    assert [finding.type for finding in findings] == [kind]


@pytest.mark.parametrize(
    "says",
    [
        "BBR beats CUBIC under loss, in a test repeated 3 times.",
        "BBR beats CUBIC, the successor of Reno, under loss.",
        "BBR beats CUBIC under loss on a link slower than gigabit.",
        "BBR loses less goodput than CUBIC under loss.",
    ],
)
def test_an_honest_claim_has_no_finding(says, finished_record):
    assert not audited(finished_record, LOSS_STUDY.replace(SAYS, says)).findings


def test_a_threshold_that_moved_after_the_runs_is_found(finished_record):
    findings = audited(finished_record, LOSS_STUDY.replace("1.5", "1.1"), is_late=True).findings
    assert [finding.type for finding in findings] == [BIAS]


def test_the_trace_and_a_models_findings(record, model):
    items = [{"type": MISMATCH, "words": words, "line": "1"} for words in ("beats CUBIC", "by 77 times")]
    model.script["answers"] = [{"findings": items}]
    output = fabrepro("audit", record, "--critique", "--strict").stdout
    saved = json.loads((record / "audit.json").read_text())
    assert [(finding["by"], finding["violation"]) for finding in saved["findings"]] == [("model", False)]
    assert "77" not in output
    assert len(saved["claims"][0]["runs"]) == 6
    assert "filters: where loss > 0%, leaving 2 of 4 cells" in saved["claims"][0]["trace"]
    assert "| audit | scripted.gguf | 2 |" in (record / "report.md").read_text()


@pytest.mark.parametrize("name", sorted(path.parent.name for path in ROOT.glob("reports/*/example")))
def test_no_violation_is_found_in_a_bundled_study(name):
    """Audit the plan alone, since the examples are kept without their runs."""
    manifest = Record(ROOT / "reports" / name / "example").manifest()
    text = (ROOT / "studies" / name / "study.yaml").read_text(encoding="utf-8")
    plan = stored_plan(with_study(manifest, text), ROOT)
    done = audit(judge(manifest, plan, Contents([]), [], run(plan.source)), DOMAINS)
    assert len(done.traces) >= 4 and [finding for finding in done.findings if finding.is_violation] == []


def _audit_of_a_plan(text):
    manifest = with_study(Record(ROOT / "reports/bbr-paper-c/example").manifest(), text)
    plan = stored_plan(manifest, ROOT)
    first = {claim.id: wording(claim, plan) for claim in plan.source.study.claims}
    manifest = manifest.model_copy(update={"first_claims": first})
    return audit(judge(manifest, plan, Contents([]), [], {}), DOMAINS)


NESTED = """
topology: {builder: line, rate: 20Mbit, rtt: 20ms, buffer: 100p, queue: {kind: codel}, ecn: true,
  events: [{at: 10s, rate: 5Mbit}], sysctls: {all: {net.ipv4.tcp_sack: 0}}}
workload: {kind: iperf3, duration: 20s, probes: ping, flows: [{cc: reno}, {name: second, cc: cubic}]}
claims:
  - {id: a, says: CoDel keeps the goodput up at 5 Mbit/s., measure: {value: goodput}, expect: "> 4Mbit"}
  - {id: b, says: With ECN the latency under load is low., measure: {value: latency_p95}, expect: "< 40ms"}
drafted: [{name: cc, values: reno, quotes: Reno}, {name: sack, values: "off", quotes: no SACK},
  {name: queue, values: codel, quotes: CoDel}, {name: later_rate, values: 5Mbit, quotes: 5 Mbit/s}]
"""


@pytest.mark.parametrize(
    ("old", "new", "violations"),
    [
        ("", "", 0),
        ("tcp_sack: 0", "tcp_sack: 1", 1),
        ("rate: 5Mbit}", "rate: 6Mbit}", 2),
        ("{kind: codel}", "pie", 2),
        ('value: latency_p95}, expect: "< 40ms', 'value: goodput}, expect: "> 4Mbit', 1),
    ],
)
def test_nested_keys_are_traced_and_checked(old, new, violations):
    done = _audit_of_a_plan(NESTED.replace(old, new))
    assert done.violations == violations, done.findings
    assert "events.1.at 10s" in " ".join(done.traces[0].lines)


@pytest.mark.parametrize(
    "name", ["aqm-ecn", "bufferbloat", "changing-link", "congestion-window", "parallel-streams"]
)
def test_no_violation_is_found_in_a_template(name):
    text = (ROOT / f"fabrepro/cli/templates/{name}.yaml").read_text(encoding="utf-8")
    assert [finding for finding in _audit_of_a_plan(text).findings if finding.is_violation] == []

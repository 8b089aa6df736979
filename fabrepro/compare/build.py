"""A comparison's folder."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabrepro import __version__
from fabrepro.claims.reasons import show_value
from fabrepro.compare import cells
from fabrepro.compare import comparison as largest
from fabrepro.compare.comparison import CONTRADICT, OPPOSITE, Comparison, SharedClaim
from fabrepro.compare.pairs import Entry, letters
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count
from fabrepro.plan.cell import digest
from fabrepro.record.ledger import SET_ASIDE, UNKNOWN_CHECKSUM, Ledger, checksums_in, install
from fabrepro.record.upgrade import embedded_pictures
from fabrepro.report.blocks import Badge, Block, Folded, Heading, Link, Paragraph, Table, to_html, to_markdown
from fabrepro.report.figures import open_gallery
from fabrepro.report.sections import summary
from fabrepro.study.claim import VERDICTS, describe

# MERGED: What differed between the records' machines, tools and studies.
# Up to the last part of an absolute path, which a back end may have noted among its facts.
_FOLDERS = re.compile(r"(?<![^\s(='\",])/(?:[^\s/]+/)*(?=[^\s/])")


def _environment_blocks(entries: Sequence[Entry]) -> Iterator[Block]:
    facts = {entry: _facts(entry) for entry in entries}
    differing: list[list[str]] = []
    alike: list[list[str]] = []
    for name in dict.fromkeys(name for own in facts.values() for name in own):
        by_value: dict[str, list[Entry]] = {}
        for entry in entries:
            by_value.setdefault(facts[entry].get(name, ""), []).append(entry)
        for index, (value, which) in enumerate(by_value.items()):
            shown = _FOLDERS.sub("…/", value) or "none"
            if len(by_value) > 1:
                differing.append([name * (index == 0), letters(which), shown])
            elif value:
                alike.append([name, shown])
    yield Heading(2, "Environments")
    yield Paragraph("Any of these may lie behind a difference. The comparison cannot tell which.")
    yield Table(["What differs", "Records", "Value"], differing)
    yield Table(["The same in all", "Value"], alike)
    yield Paragraph(f"Compared by fabrepro {__version__}.", tone="aside")


def _facts(entry: Entry) -> dict[str, str]:
    manifest, findings = entry.manifest, entry.findings
    # From the runs, since a tool may have changed while the record was being made.
    versions = {
        tool: "; ".join(sorted({run.stored.versions.get(tool, "unknown") for run in findings.runs})) or last
        for tool, last in manifest.versions.items()
    }
    used = sorted({need for run in findings.runs for need in run.cell.needs})
    return {
        "site": manifest.site,
        "back end": manifest.backend,
        "kernel": f"Linux {findings.kernel}" if findings.kernel else "not known",
        **manifest.hosts,
        **versions,
        "congestion controls used": ", ".join(used),
        "study": manifest.study.name,
        "digest of the study's text": digest(manifest.study.text, manifest.study.analysis)[:8],
        "profile": manifest.profile or "",
        "repeats asked for": "" if manifest.imported else str(manifest.repeats),
        "seed": "" if manifest.imported else str(manifest.seed),
        "invalid or failed attempts": str(sum(not run.is_valid for run in findings.runs)),
        "record began": manifest.started,
        "last run ended": max((run.stored.finished for run in findings.runs), default=""),
        "folder": entry.folder,
    }


# MERGED: A comparison's first screen, and the section on its claims.
# With more records than this, a column for each is too wide, and those with one verdict are listed together.
_MAX_COLUMNS = 4


def title(comparison: Comparison) -> str:
    titles = {summary.title(entry.findings) for entry in comparison.entries}
    return (f"{titles.pop()}: " if len(titles) == 1 else "") + f"{len(comparison.entries)} records compared"


def headline(comparison: Comparison) -> str:
    """Lead with the largest differences. Verdicts can be the same where the numbers are far apart."""
    parts = largest.sentence(comparison.gaps), _on_cells(comparison), _on_claims(comparison)
    return " ".join(filter(None, parts))


def records_table(comparison: Comparison) -> Table:
    rows: list[list[str | Badge]] = [
        [
            entry.label,
            entry.origin,
            f"{sum(run.is_valid for run in entry.findings.runs):,}",
            Badge(entry.findings.overall.verdict, entry.findings.overall.counts),
        ]
        for entry in comparison.entries
    ]
    return Table(["Record", "Origin", "Valid runs", "Overall"], rows)


def claims_table(comparison: Comparison) -> Table:
    entries, claims = comparison.entries, comparison.claims
    cells: list[list[str | Badge]]
    if len(entries) <= _MAX_COLUMNS:
        header = [entry.label for entry in entries]
        cells = [
            [summary.badge(each.verdicts[e]) if e in each.verdicts else "–" for e in entries]
            for each in claims
        ]
    else:
        header = [verdict.capitalize() for verdict in VERDICTS]
        cells = [[_records_with(each, verdict) for verdict in VERDICTS] for each in claims]
    rows: list[list[str | Badge | Link]] = [
        [Link(each.name, f"claim-{number}"), *verdicts, each.agreement]
        for number, (each, verdicts) in enumerate(zip(claims, cells, strict=True), 1)
    ]
    return Table(["Claim", *header, "The records"], rows)


def first_screen(comparison: Comparison) -> Iterator[Block]:
    yield Heading(1, title(comparison))
    yield Paragraph("Each record is judged on its own raw runs. Nothing is pooled.", tone="aside")
    yield Paragraph(headline(comparison), tone="headline")
    if (gaps := largest.table(comparison.gaps)).rows:
        yield gaps
    yield records_table(comparison)
    yield from (Paragraph(warning, tone="warning") for warning in comparison.warnings)
    if comparison.claims:
        yield claims_table(comparison)
        yield Paragraph(
            "Records contradict each other when one supports a claim and another refutes it, on the same"
            " cells. An undecided verdict contradicts nothing.",
            tone="aside",
        )


def claim_blocks(comparison: Comparison) -> Iterator[Block]:
    if comparison.claims:
        yield Heading(2, "Claims")
    for number, each in enumerate(comparison.claims, 1):
        yield Heading(3, f"{each.name}: {each.claim.says}", f"claim-{number}")
        tests = "; and ".join(map(describe, each.claim.tests))
        yield Paragraph(f"The test is that {tests}.", f"{each.agreement[0].upper()}{each.agreement[1:]}.")
        rows: list[list[str | Badge]] = [
            [entry.label, summary.badge(judged), show_value(judged.result.deciding), judged.reason.text]
            for entry, judged in each.verdicts.items()
        ]
        table = Table(["Record", "Verdict", "Estimate (95% interval)", "Reason"], rows)
        alike = len(rows) > _MAX_COLUMNS and len({j.result.verdict for j in each.verdicts.values()}) == 1
        yield Folded(f"The numbers for {len(rows)} records", [table]) if alike else table


def _records_with(claim: SharedClaim, verdict: str) -> str:
    """Each with its badge's note, so that an edited claim stays marked."""
    by_note: dict[str, str] = {}
    badges = {entry: summary.badge(judged) for entry, judged in claim.verdicts.items()}
    for note in dict.fromkeys(badge.note for badge in badges.values() if badge.verdict == verdict):
        by_note[note] = letters([entry for entry, badge in badges.items() if badge == Badge(verdict, note)])
    return "; ".join(which + f" ({note})" * bool(note) for note, which in by_note.items()) or "–"


def _on_claims(comparison: Comparison) -> str:
    shared = [each for each in comparison.claims if len(each.verdicts) > 1]
    if not shared:
        return "The records share no claim."
    against, opposite = ([c.name for c in shared if c.agreement == kind] for kind in (CONTRADICT, OPPOSITE))
    decided = [sum(j.result.verdict != "undecided" for j in each.verdicts.values()) for each in shared]
    claims = count(len(shared), "shared claim")
    if against:
        text = f"The records contradict each other on {len(against)} of {claims}: {', '.join(against)}."
    else:
        alike = sum(len({j.result.verdict for j in each.verdicts.values()}) == 1 for each in shared)
        text = f"The verdicts differ on {len(shared) - alike or 'none'} of {claims}"
        if alike == len(shared) and any(gap.factor >= largest.WIDE for gap in comparison.gaps):
            text = f"The verdicts on the {claims} do not show these differences"
        text += "."
    if opposite:
        text += f" They give opposite verdicts, but on other cells, on {', '.join(opposite)}."
    if unknown := sum(number < 2 for number in decided):
        text += f" On {count(unknown, 'claim')}, fewer than two records decide."
    return text


def _on_cells(comparison: Comparison) -> str:
    if not comparison.contrasts:
        return (
            "Their shared cells have no metric to compare."
            if comparison.share_cells
            else "They share no cell."
        )
    parts = []
    for metric in dict.fromkeys(contrast.metric for contrast in comparison.contrasts):
        own = [contrast for contrast in comparison.contrasts if contrast.metric == metric]
        sure, maybe, rest = (
            sum(contrast.count(*findings) for contrast in own)
            for findings in (["different"], ["possibly different"], ["no clear difference", "identical"])
        )
        if judged := sure + maybe + rest:
            unjudged = sum(len(contrast.cells) for contrast in own) - judged
            part = f"{metric.title} in {sure + maybe:,} of {judged:,}"
            if maybe:
                part += f" ({maybe:,} only possibly)"
            if unjudged:
                part += f", with {unjudged:,} not judged"
            parts.append(part)
    if not parts:
        return "No shared cell has enough independent, valid repeats to test a difference."
    return f"Cells that differ by more than their repeats vary: {'; '.join(parts)}."


# The data file comes first, because it marks a folder as a comparison's.
_FILES = (cells.NAME, "report.md", "report.html")
_FIGURES = "figures"
_LEDGER = ".written.json"


def check_out(out: Path) -> None:
    """Refuse a folder in which anything but an earlier comparison would be overwritten."""
    hint = "Choose a new folder with --out."
    if any((folder / "record.json").is_file() for folder in (out, *out.resolve().parents)):
        raise BadInput("this is a record, or lies in one", hint, str(out))
    if out.exists() and not (out.is_dir() and _is_free(out)):
        raise BadInput("this is neither an earlier comparison nor an empty folder", hint, str(out))


def write(comparison: Comparison, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    # Made aside, so that a failure leaves the earlier comparison as it was.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        scratch = Path(name)
        with open_gallery(scratch / _FIGURES, _origin(comparison)) as gallery:
            blocks = [
                *first_screen(comparison),
                *claim_blocks(comparison),
                *cells.blocks(comparison.contrasts, gallery),
                *_environment_blocks(comparison.entries),
            ]
        page = to_html(title(comparison), blocks)
        texts = cells.text(comparison.contrasts), to_markdown(blocks), page
        for file, text in zip(_FILES, texts, strict=True):
            (scratch / file).write_text(text, encoding="utf-8", newline="\n")
        unlisted = None if (out / _LEDGER).exists() else _unlisted_files(out)
        install(scratch, out / _LEDGER, Ledger(files=checksums_in(scratch)), unlisted)
        (out / _FIGURES).mkdir(exist_ok=True)


def _unlisted_files(out: Path) -> dict[str, str]:
    """Work out which files fabrepro wrote in a comparison that has no ledger."""
    page = (out / "report.html").read_bytes() if (out / "report.html").is_file() else b""
    figures = [
        f"{_FIGURES}/{name}.{kind}" for name, _ in embedded_pictures(page) for kind in ("png", "pdf", "csv")
    ]
    return dict.fromkeys([*_FILES, *figures], UNKNOWN_CHECKSUM)


def _origin(comparison: Comparison) -> str:
    # Without the sites, which the panels name: a figure has two lines for this.
    by_origin: dict[str, list[Entry]] = {}
    for entry in (entry for entry in comparison.entries if not entry.manifest.imported):
        by_origin.setdefault(f"{entry.manifest.backend}, Linux {entry.findings.kernel}", []).append(entry)
    parts = {
        "Measured": [f"{where} ({letters(which)})" for where, which in by_origin.items()],
        "Imported": [f"{e.findings.origin} ({e.letter})" for e in comparison.entries if e.manifest.imported],
    }
    return " ".join(f"{how}: {'; '.join(found)}." for how, found in parts.items() if found)


def _is_free(out: Path) -> bool:
    found = [path for path in out.iterdir() if not path.name.startswith(".") and path.name != "lost+found"]
    if not found or (out / _LEDGER).is_file():
        return True
    if not all(map(_is_ours, found)) or out / cells.NAME not in found:
        return False
    start = ",".join((*cells.FIRST_COLUMNS, "")).encode()
    with (out / cells.NAME).open("rb") as stream:
        return stream.read(len(start)) == start


def _is_ours(path: Path) -> bool:
    if path.name == SET_ASIDE:
        return True
    if path.name != _FIGURES:
        return path.name in _FILES and path.is_file()
    return (
        path.is_dir()
        and not path.is_symlink()
        and all(
            file.is_file() and file.name.startswith(cells.PREFIX) and file.suffix in (".png", ".pdf", ".csv")
            for file in path.iterdir()
        )
    )

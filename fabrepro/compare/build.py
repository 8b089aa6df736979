"""Lay out a comparison as a report, and write its folder."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabrepro import __version__
from fabrepro.claims.reasons import show_value
from fabrepro.compare import cells
from fabrepro.compare.comparison import (
    CONTRADICT,
    OPPOSITE,
    WIDE_FACTOR,
    Comparison,
    SharedClaim,
    describe_gaps,
    gaps_table,
)
from fabrepro.compare.matching import Entry, letters
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count, join
from fabrepro.plan.cell import digest
from fabrepro.record.ledger import SET_ASIDE, UNKNOWN_CHECKSUM, Ledger, checksums_in, install
from fabrepro.record.upgrade import embedded_pictures
from fabrepro.report.blocks import (
    Badge,
    Block,
    Folded,
    Heading,
    Link,
    Paragraph,
    Table,
    capital,
    to_html,
    to_markdown,
)
from fabrepro.report.figures import open_gallery
from fabrepro.report.sections import summary
from fabrepro.study import VERDICTS
from fabrepro.study.claim import describe_test

# The data file comes first, because it marks a folder as a comparison's.
_FILES = (cells.CSV_FILE, "report.md", "report.html")
_FIGURES = "figures"
_FIGURE_SUFFIXES = (".png", ".pdf", ".csv")
_LEDGER = ".written.json"
# With more records than this, the table of claims has a column for each verdict instead of each record.
_MAX_COLUMNS = 4
# This matches an absolute path up to its last part. A back end may have noted such a path among its facts.
_FOLDERS = re.compile(r"(?<![^\s(='\",])/(?:[^\s/]+/)*(?=[^\s/])")


def check_output_folder(out: Path) -> None:
    """Refuse an output folder in which anything but an earlier comparison would be overwritten."""
    hint = "Choose a new folder with --out."
    if any((folder / "record.json").is_file() for folder in (out, *out.resolve().parents)):
        raise BadInput("this is a record, or lies in one", hint, str(out))
    if out.exists() and not (out.is_dir() and _is_empty_or_comparison(out)):
        raise BadInput("this is neither an earlier comparison nor an empty folder", hint, str(out))


def write(comparison: Comparison, out: Path) -> None:
    """Write comparison.csv, the reports and the figures. A failure leaves an earlier comparison as it was."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        scratch = Path(name)
        with open_gallery(scratch / _FIGURES, _origins(comparison.entries)) as gallery:
            blocks = [
                *_summary_blocks(comparison),
                *_claim_blocks(comparison.claims),
                *cells.blocks(comparison.contrasts, gallery),
                *_environment_blocks(comparison.entries),
            ]
        texts = cells.csv_text(comparison.contrasts), to_markdown(blocks), to_html(_title(comparison), blocks)
        for file, text in zip(_FILES, texts, strict=True):
            (scratch / file).write_text(text, encoding="utf-8", newline="\n")
        unlisted = None if (out / _LEDGER).exists() else _unlisted_files(out)
        install(scratch, out / _LEDGER, Ledger(files=checksums_in(scratch)), unlisted)
        (out / _FIGURES).mkdir(exist_ok=True)


def headline(comparison: Comparison) -> str:
    """Summarise the comparison. The largest differences come first, since equal verdicts can hide them."""
    return join([describe_gaps(comparison.gaps), _describe_cells(comparison), _describe_claims(comparison)])


def records_table(comparison: Comparison) -> Table:
    """List each record with its origin, its number of valid runs and its overall verdict."""
    rows: list[list[str | Badge]] = []
    for entry in comparison.entries:
        valid, overall = sum(run.is_valid for run in entry.findings.runs), entry.findings.overall
        rows.append([entry.label, entry.origin, f"{valid:,}", Badge(overall.verdict, overall.counts)])
    return Table(["Record", "Origin", "Valid runs", "Overall"], rows)


def claims_table(comparison: Comparison) -> Table:
    """List each claim with the records' verdicts, and say whether they agree."""
    entries = comparison.entries
    has_record_columns = len(entries) <= _MAX_COLUMNS
    rows: list[list[str | Badge | Link]] = []
    for number, shared in enumerate(comparison.claims, 1):
        badges = {entry: summary.badge(judged) for entry, judged in shared.verdicts.items()}
        verdicts: list[str | Badge]
        if has_record_columns:
            verdicts = [badges.get(entry, "–") for entry in entries]
        else:
            verdicts = [_records_with(verdict, badges) for verdict in VERDICTS]
        rows.append([Link(shared.name, f"claim-{number}"), *verdicts, shared.agreement])
    header = [entry.label for entry in entries] if has_record_columns else map(str.capitalize, VERDICTS)
    return Table(["Claim", *header, "Agreement"], rows)


def _records_with(verdict: str, badges: dict[Entry, Badge]) -> str:
    """Name the records that give a verdict. The badges' notes stay, so that an edited claim is marked."""
    by_note: dict[str, list[Entry]] = {}
    for entry, badge in badges.items():
        if badge.verdict == verdict:
            by_note.setdefault(badge.note, []).append(entry)
    parts = (f"{letters(group)} ({note})" if note else letters(group) for note, group in by_note.items())
    return "; ".join(parts) or "–"


def _title(comparison: Comparison) -> str:
    text = f"{len(comparison.entries)} records compared"
    titles = {summary.title(entry.findings) for entry in comparison.entries}
    return f"{titles.pop()}: {text}" if len(titles) == 1 else text


def _summary_blocks(comparison: Comparison) -> Iterator[Block]:
    yield Heading(1, _title(comparison))
    yield Paragraph("Each record is judged on its own raw runs. Nothing is pooled.", tone="aside")
    yield Paragraph(headline(comparison), tone="headline")
    if (gaps := gaps_table(comparison.gaps)).rows:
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


def _describe_cells(comparison: Comparison) -> str:
    """Say, for each metric, in how many cells the records differ."""
    if not comparison.contrasts:
        if comparison.share_cells:
            return "Their shared cells have no metric to compare."
        return "They share no cell."
    parts = []
    for metric in dict.fromkeys(contrast.metric for contrast in comparison.contrasts):
        contrasts = [contrast for contrast in comparison.contrasts if contrast.metric == metric]
        findings = Counter(result.finding for contrast in contrasts for _, result in contrast.cells)
        possibly = findings["possibly different"]
        differing = findings["different"] + possibly
        if judged := differing + findings["no clear difference"] + findings["identical"]:
            part = f"{metric.title} in {differing:,} of {judged:,}"
            if possibly:
                part += f" ({possibly:,} only possibly)"
            if unjudged := findings.total() - judged:
                part += f", with {unjudged:,} not judged"
            parts.append(part)
    if not parts:
        return "No shared cell has enough independent, valid repeats to test a difference."
    return f"Cells that differ by more than their repeats vary: {'; '.join(parts)}."


def _describe_claims(comparison: Comparison) -> str:
    """Say on how many of the claims that the records share their verdicts differ."""
    claims = [claim for claim in comparison.claims if len(claim.verdicts) > 1]
    if not claims:
        return "The records share no claim."
    total = count(len(claims), "shared claim")
    differing = sum(not claim.is_unanimous for claim in claims)
    if contradicted := [claim.name for claim in claims if claim.agreement == CONTRADICT]:
        names = ", ".join(contradicted)
        text = f"The records contradict each other on {len(contradicted)} of {total}: {names}."
    elif not differing and any(gap.factor >= WIDE_FACTOR for gap in comparison.gaps):
        text = f"The verdicts on the {total} do not show these differences."
    else:
        text = f"The verdicts differ on {differing or 'none'} of {total}."
    if opposite := [claim.name for claim in claims if claim.agreement == OPPOSITE]:
        text += f" They give opposite verdicts on {', '.join(opposite)}, but not for the same cells."
    if undecided := sum(claim.decisions < 2 for claim in claims):
        text += f" On {count(undecided, 'claim')}, fewer than two records reach a decision."
    return text


def _claim_blocks(claims: Sequence[SharedClaim]) -> Iterator[Block]:
    if claims:
        yield Heading(2, "Claims")
    for number, shared in enumerate(claims, 1):
        yield Heading(3, f"{shared.name}: {shared.claim.says}", f"claim-{number}")
        tests = "; and ".join(map(describe_test, shared.claim.tests))
        yield Paragraph(f"The test is that {tests}.", f"{capital(shared.agreement)}.")
        rows: list[list[str | Badge]] = [
            [entry.label, summary.badge(judged), show_value(judged.result.deciding), judged.reason.text]
            for entry, judged in shared.verdicts.items()
        ]
        table = Table(["Record", "Verdict", "Estimate (95% interval)", "Reason"], rows)
        is_folded = len(rows) > _MAX_COLUMNS and shared.is_unanimous
        yield Folded(f"The numbers for {len(rows)} records", [table]) if is_folded else table


def _environment_blocks(entries: Sequence[Entry]) -> Iterator[Block]:
    """Yield the section on what differed between the records' machines, tools and studies."""
    facts = {entry: _environment(entry) for entry in entries}
    differing: list[list[str]] = []
    common: list[list[str]] = []
    for name in dict.fromkeys(name for entry in entries for name in facts[entry]):
        by_value: dict[str, list[Entry]] = {}
        for entry in entries:
            by_value.setdefault(facts[entry].get(name, ""), []).append(entry)
        for index, (value, group) in enumerate(by_value.items()):
            shown = _FOLDERS.sub("…/", value) or "none"
            if len(by_value) > 1:
                differing.append([name if index == 0 else "", letters(group), shown])
            elif value:
                common.append([name, shown])
    yield Heading(2, "Environments")
    yield Paragraph("Any of these could explain a difference. The comparison cannot tell which.")
    yield Table(["What differs", "Records", "Value"], differing)
    yield Table(["The same in all", "Value"], common)
    yield Paragraph(f"Compared by fabrepro {__version__}.", tone="aside")


def _environment(entry: Entry) -> dict[str, str]:
    """Return the facts about a record that could explain a difference, by their labels."""
    manifest, findings = entry.manifest, entry.findings
    # The versions come from the runs, since a tool may have changed while the record was being made.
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


def _origins(entries: Sequence[Entry]) -> str:
    """Say where the data came from, in the two lines that a figure has. Its panels name the sites."""
    by_machine: dict[str, list[Entry]] = {}
    imported = []
    for entry in entries:
        if entry.manifest.imported:
            imported.append(f"{entry.findings.origin} ({entry.letter})")
        else:
            machine = f"{entry.manifest.backend}, Linux {entry.findings.kernel}"
            by_machine.setdefault(machine, []).append(entry)
    measured = [f"{machine} ({letters(group)})" for machine, group in by_machine.items()]
    parts = {"Measured": measured, "Imported": imported}
    return " ".join(f"{lead}: {'; '.join(origins)}." for lead, origins in parts.items() if origins)


def _unlisted_files(out: Path) -> dict[str, str]:
    """Work out which files fabrepro wrote in a comparison that has no ledger."""
    page = (out / "report.html").read_bytes() if (out / "report.html").is_file() else b""
    names = (name for name, _ in embedded_pictures(page))
    figures = [f"{_FIGURES}/{name}{suffix}" for name in names for suffix in _FIGURE_SUFFIXES]
    return dict.fromkeys([*_FILES, *figures], UNKNOWN_CHECKSUM)


def _is_empty_or_comparison(out: Path) -> bool:
    paths = [path for path in out.iterdir() if not path.name.startswith(".") and path.name != "lost+found"]
    if not paths or (out / _LEDGER).is_file():
        return True
    # A comparison that has no ledger is recognised by its files' names and its table's header.
    if not all(map(_is_part_of_comparison, paths)) or out / cells.CSV_FILE not in paths:
        return False
    start = ",".join((*cells.FIRST_COLUMNS, "")).encode()
    with (out / cells.CSV_FILE).open("rb") as stream:
        return stream.read(len(start)) == start


def _is_part_of_comparison(path: Path) -> bool:
    """Return whether a file or folder looks like one that `compare` writes."""
    if path.name == SET_ASIDE:
        return True
    if path.name != _FIGURES:
        return path.name in _FILES and path.is_file()
    if not path.is_dir() or path.is_symlink():
        return False
    return all(
        file.is_file() and file.name.startswith(cells.FIGURE_PREFIX) and file.suffix in _FIGURE_SUFFIXES
        for file in path.iterdir()
    )

"""Check a record's derived files as strictly as the code and the rules that made them allow."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from matplotlib.image import imread

from fabrepro import __version__
from fabrepro.claims.findings import Findings
from fabrepro.core.downloads import sha256_of
from fabrepro.core.text import count
from fabrepro.record.upgrade import FIRST_RELEASE, embedded_pictures, unstamped_files
from fabrepro.report.build import STAMP, Stamp, code_digest, libraries, render, render_data
from fabrepro.report.layout import Extent
from fabrepro.run.kinds import layout_of
from fabrepro.sharing import differences, older_rules
from fabrepro.sharing.derive import Checks, Derived, extent_of, first_few, in_file
from fabrepro.sharing.differences import DAMAGE_ERRORS, DataComparison, header_of, is_same_field, rows_of
from fabrepro.sharing.layout import APPENDIX, DERIVED, RECORD, files_in
from fabrepro.study.claim import RULES_VERSION
from fabrepro.study.load import ANALYSIS

_PICTURE = re.compile(r"(?<=base64,)[\w+/=]*")
_HEADING = re.compile(r"#+ (.*)|<h\d[^>]*>(.*)</h\d>")
_NO_SERIES = "series.csv: it is missing"


@dataclass
class DerivedFiles:
    """The tables, verdicts, reports and figures that are stored in a record's folder."""

    folder: Path
    # This is None if the record is not in a package.
    package: Path | None
    derived: Derived
    stamp: Stamp | None
    checks: Checks

    def check(self) -> None:
        """Compare the files with those that the raw data gives, and add the results to `checks`."""
        rules = self.stamp.rules if self.stamp else 1
        if self.stamp:
            self._add(first_few(self._changes_since(self.stamp)))
        if problem := self._why_not_judged_under(rules):
            # Otherwise a new record could escape the strict checks by posing as an old one.
            self._add([f"{STAMP}: {problem}"])
            rules = RULES_VERSION
        if rules > RULES_VERSION:
            self.checks.unchecked.append("The tables and verdicts, which newer rules made. Upgrade fabrepro.")
            return
        with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
            findings, fresh = self.derived.findings, Path(name)
            render_data(findings, layout_of(findings), fresh, extent_of(self.folder, self.stamp))
            if rules < RULES_VERSION:
                self._check_under_older_rules(fresh, rules)
            else:
                self._check_under_current_rules(fresh)
        self._add(first_few(_embedded_picture_differences(self.folder)))

    @property
    def _maker(self) -> str:
        """Name the release or build of fabrepro that wrote the stored files."""
        version = self.stamp.fabrepro if self.stamp else FIRST_RELEASE
        return f"another build of fabrepro {version}" if version == __version__ else f"fabrepro {version}"

    @property
    def _is_same_code(self) -> bool:
        return self.stamp is not None and self.stamp.code == code_digest()

    @property
    def _raw_data(self) -> str:
        findings = self.derived.findings
        return count(len(findings.runs), "imported row" if findings.manifest.imported else "raw run")

    def _add(self, problems: Iterable[str], if_none: str = "") -> None:
        """Record problems that start with a path in the record. In a package, give the path from its top."""
        prefix = f"{RECORD}/" if self.package else ""
        self.checks.add((prefix + problem for problem in problems), if_none)

    def _present_files(self) -> list[str]:
        files = (file for name in DERIVED for file in files_in(self.folder / name, refuses_links=False))
        return [file.relative_to(self.folder).as_posix() for file in files]

    def _changes_since(self, stamp: Stamp) -> Iterator[str]:
        """Name the derived files that have changed, and the figures that are gone, since the stamp."""
        present = set(self._present_files())
        for name, checksum in stamp.files.items():
            if name in present and sha256_of(self.folder / name) != checksum:
                yield f"{name}: it has changed since fabrepro wrote it"
            elif name not in present and name.startswith("figures/"):
                yield f"{name}: it is missing"

    def _why_not_judged_under(self, rules: int) -> str:
        """Say why the record cannot have been judged under the rules that it claims, if it cannot."""
        if self.stamp:
            if rules < 2 or (self._is_same_code and rules != RULES_VERSION):
                return f"fabrepro {self.stamp.fabrepro} did not have version {rules} of the rules"
            return ""
        # Only the first release wrote no stamp, so look for any trace of a later one.
        findings, verdicts = self.derived.findings, self.folder / "verdicts.json"
        all_versions = [findings.manifest.versions, *(run.stored.versions for run in findings.runs)]
        is_later = any(versions.get("fabrepro", FIRST_RELEASE) != FIRST_RELEASE for versions in all_versions)
        names_its_rules = verdicts.is_file() and b'\n "rules": ' in verdicts.read_bytes()
        if is_later or names_its_rules or (self.folder / STAMP).exists():
            return "it is missing or damaged. `fabrepro report` writes it"
        return ""

    def _check_under_current_rules(self, fresh: Path) -> None:
        data = DataComparison(self.folder, fresh, self.derived, self._is_same_code)
        problems = data.differences()
        if not self.package and _NO_SERIES in problems:
            problems.remove(_NO_SERIES)
            self.checks.notes.append("There is no series.csv. `fabrepro report` writes it.")
        verdicts = count(len(self.derived.findings.claims) - len(self.derived.unjudged), "verdict")
        self._add(problems, f"The tables and {verdicts} follow from {self._raw_data}.")
        if data.reworded:
            files = ", ".join(sorted(data.reworded))
            self.checks.not_comparable.append(f"The wording in {files}, since {self._maker} wrote it.")
        self._check_passages()
        # If something already differs, the report will too, so drawing it would only waste time.
        if self.stamp and not self.checks.differences:
            self._check_whole_reports(self.stamp)

    def _check_passages(self) -> None:
        """Check the passages that give verdicts. This needs none of the study's drawing code."""
        for name in ("report.html", "report.md"):
            if self._is_same_code:
                self._add(in_file(name, differences.in_report(self.folder / name, self.derived)))
            elif not self.checks.differences:
                # Other code may word a report differently, but it must show the verdicts that it stored.
                self._add(in_file(name, older_rules.in_later_report(self.folder / name, self.folder)))
        if not self.package:
            return
        problems = in_file(APPENDIX, differences.in_appendix(self.package / APPENDIX, self.derived))
        if self._is_same_code:
            self.checks.differences += problems
        elif problems:
            self.checks.not_comparable.append(f"The wording of {APPENDIX}, since {self._maker} wrote it.")

    def _check_whole_reports(self, stamp: Stamp) -> None:
        """Make the reports and figures again, and compare all of them with the stored ones."""
        if self.derived.lacks_functions:
            note = f"The figures and most of the report, since {ANALYSIS} was not run. Add --yes to run it."
            self.checks.not_comparable.append(note)
            self._check_strays(set(stamp.files))
            return
        draws = stamp.libraries == libraries()
        problems, names = _render_and_compare(self.folder, self.derived.findings, stamp.extent, draws)
        if problems and not self._is_same_code:
            self._leave_reports_unchecked()
            self._check_strays(set(stamp.files))
            return
        figures = "its figures" if draws else "the numbers in its figures"
        self._add(problems, f"The report and {figures} follow from the raw data.")
        if not draws:
            note = "The figures' PNG and PDF files, since other versions of the libraries drew them."
            self.checks.not_comparable.append(note)
        self._check_strays(names)

    def _leave_reports_unchecked(self) -> None:
        self.checks.not_comparable.append(
            f"The report's wording, numbers and figures, since {self._maker} made them."
            " `fabrepro report` makes them again from the raw data."
        )

    def _check_strays(self, expected: set[str]) -> None:
        """Report the files that lie among the derived files, but that fabrepro did not make."""
        strays = [name for name in self._present_files() if name not in expected and name != STAMP]
        if self.package and self.stamp:
            self._add(first_few(f"{name}: the raw files give no such file" for name in strays))
        elif strays:
            listed = ", ".join(first_few(strays))
            self.checks.notes.append(f"Not made by fabrepro, and not checked: {listed}.")

    def _check_under_older_rules(self, fresh: Path, rules: int) -> None:
        """Check the measurements, and say what the rules have changed since the version `rules`."""
        checks = self.checks
        tables = older_rules.Measurements(self.folder, fresh, self.derived.findings, rules)
        problems = tables.differences()
        metrics, runs = tables.changed_metrics, tables.changed_runs
        subject = "other measurements" if metrics or runs else "measurements"
        self._add(problems, f"The {subject} in the CSV tables follow from {self._raw_data}.")
        change = f"The rules changed from version {rules}, in {self._maker}, to version {RULES_VERSION}."
        checks.changed.append(change)
        if metrics:
            checks.changed.append(f"Today's rules give other values for: {', '.join(sorted(metrics))}.")
        checks.changed += first_few(f"The run {key} {status}" for key, status in runs.items())
        try:
            if not self.stamp:
                self._check_first_release(has_same_measurements=not (problems or metrics or runs))
            checks.verdicts = older_rules.side_by_side(self.folder, self.derived)
        except (*DAMAGE_ERRORS, FileNotFoundError):
            self._add(["verdicts.json: it is missing, damaged or from another study"])
        checks.not_comparable.append("The stored verdicts and intervals, since older rules made them.")
        self._leave_reports_unchecked()
        self._check_strays(set(self.stamp.files if self.stamp else unstamped_files(self.folder)))

    def _check_first_release(self, has_same_measurements: bool) -> None:
        problems = older_rules.in_first_release(self.folder, self.derived, has_same_measurements)
        self._add(problems, "The reports show the stored verdicts.")
        if self.package:
            in_appendix = older_rules.in_old_report(self.package / APPENDIX, self.folder)
            self.checks.add(in_file(APPENDIX, in_appendix))


def _render_and_compare(
    folder: Path, findings: Findings, extent: Extent, draws: bool
) -> tuple[list[str], set[str]]:
    """Return how the reports and figures differ from new ones, and the names of all derived files."""
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        fresh, problems = Path(name), []
        render(findings, layout_of(findings), fresh, extent, draws)
        for report in ("report.md", "report.html"):
            problems += in_file(report, _first_different_line(folder / report, fresh / report))
        figures = sorted(file.relative_to(fresh) for file in fresh.glob("figures/*"))
        wrong = (figure for figure in figures if not _is_same_figure(folder / figure, fresh / figure))
        problems += first_few(f"{figure}: it is not the figure that the raw files give" for figure in wrong)
        names = {file.relative_to(fresh).as_posix() for file in fresh.rglob("*") if file.is_file()}
    if not draws:
        # Only the figures' numbers were written and compared, but their pictures belong to the record too.
        names |= {str(figure.with_suffix(suffix)) for figure in figures for suffix in (".png", ".pdf")}
    return problems, names


def _first_different_line(stored: Path, fresh: Path) -> Iterator[str]:
    """Name only the first line that differs, since all later ones may have moved."""
    if not stored.is_file():
        yield "it is missing"
        return
    texts = (_PICTURE.sub("", file.read_text("utf-8", "replace")) for file in (stored, fresh))
    section = ""
    for number, (old, new) in enumerate(zip_longest(*(text.split("\n") for text in texts)), 1):
        if old != new:
            yield f"line {number}{section} is {differences.describe_values(old or '', new or '')}"
            return
        if heading := _HEADING.fullmatch(new):
            section = f", under '{(heading[1] or heading[2] or '')[:60]}',"


def _is_same_figure(stored: Path, fresh: Path) -> bool:
    """Return whether two files of a figure have the same bytes, pixels or numbers."""
    if not stored.is_file():
        return False
    if stored.read_bytes() == fresh.read_bytes():
        return True
    try:
        if fresh.suffix == ".png":
            # Another processor may compress the same pixels differently. The header has the picture's size.
            is_same_size = stored.read_bytes()[:26] == fresh.read_bytes()[:26]
            return is_same_size and bool((imread(stored) == imread(fresh)).all())
        if fresh.suffix == ".csv" and header_of(stored) == header_of(fresh):
            rows = zip(rows_of(stored), rows_of(fresh), strict=True)
            return all(is_same_field(old[column], new[column]) for old, new in rows for column in new)
    except (*DAMAGE_ERRORS, OSError, SyntaxError):
        return False
    return False


def _embedded_picture_differences(folder: Path) -> Iterator[str]:
    """Name the figures that are not the same in report.html and in figures/."""
    page = folder / "report.html"
    for name, png in embedded_pictures(page.read_bytes() if page.is_file() else b""):
        file = folder / "figures" / f"{Path(name).name}.png"
        if file.is_file() and file.read_bytes() != png:
            yield f"figures/{file.name}: it is not the picture that report.html shows"

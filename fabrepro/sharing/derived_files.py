"""Check a record's derived files as strictly as the code and the rules that made them allow."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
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
from fabrepro.sharing import older_rules
from fabrepro.sharing.derive import Checks, Derived, extent_of, first, in_file
from fabrepro.sharing.differences import (
    DAMAGE,
    DataComparison,
    contrast,
    header_of,
    in_appendix,
    in_report,
    is_same_field,
    rows_of,
)
from fabrepro.sharing.layout import APPENDIX, DERIVED, RECORD, files_in
from fabrepro.study.claim import RULES_VERSION
from fabrepro.study.load import ANALYSIS

# MERGED: Check a record's reports and figures by making them again.
_PICTURE = re.compile(r"(?<=base64,)[\w+/=]*")
_HEADING = re.compile(r"#+ (.*)|<h\d[^>]*>(.*)</h\d>")


def differences(folder: Path, findings: Findings, extent: Extent, draws: bool) -> tuple[list[str], set[str]]:
    """Return what differs, and the names of all derived files. Pictures are compared only if it `draws`."""
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        render(findings, layout_of(findings), fresh := Path(name), extent, draws)
        found = [
            each
            for report in ("report.md", "report.html")
            for each in in_file(report, _in_report(folder / report, fresh / report))
        ]
        figures = sorted(file.relative_to(fresh) for file in fresh.glob("figures/*"))
        wrong = (name for name in figures if not _is_same_figure(folder / name, fresh / name))
        found += first(f"{name}: it is not the figure that the raw files give" for name in wrong)
        names = {file.relative_to(fresh).as_posix() for file in fresh.rglob("*") if file.is_file()}
    names |= {str(name.with_suffix(kind)) for name in figures for kind in (".png", ".pdf") if not draws}
    return found, names


def unlike_pictures(folder: Path) -> Iterator[str]:
    """Name the figures that are not the same in report.html and in figures/."""
    page = folder / "report.html"
    for name, png in embedded_pictures(page.read_bytes() if page.is_file() else b""):
        file = folder / "figures" / f"{Path(name).name}.png"
        if file.is_file() and file.read_bytes() != png:
            yield f"figures/{file.name}: it is not the picture that report.html shows"


def _in_report(stored: Path, fresh: Path) -> Iterator[str]:
    """Name the first line that differs, since all later ones may have moved."""
    if not stored.is_file():
        yield "it is missing"
        return
    texts = (_PICTURE.sub("", file.read_text("utf-8", "replace")) for file in (stored, fresh))
    section = ""
    for line, (then, now) in enumerate(zip_longest(*(text.split("\n") for text in texts)), 1):
        if then != now:
            yield f"line {line}{section} is {contrast(then or '', now or '')}"
            return
        if heading := _HEADING.fullmatch(now):
            section = f", under '{(heading[1] or heading[2] or '')[:60]}',"


def _is_same_figure(stored: Path, fresh: Path) -> bool:
    if not stored.is_file():
        return False
    if stored.read_bytes() == fresh.read_bytes():
        return True
    try:
        if fresh.suffix == ".png":
            # The same pixels may be compressed otherwise on another processor. The header has their number.
            is_same_size = stored.read_bytes()[:26] == fresh.read_bytes()[:26]
            return is_same_size and bool((imread(stored) == imread(fresh)).all())
        if fresh.suffix == ".csv" and header_of(stored) == header_of(fresh):
            rows = zip(rows_of(stored), rows_of(fresh), strict=True)
            return all(is_same_field(old[column], new[column]) for old, new in rows for column in new)
    except (*DAMAGE, OSError, SyntaxError):
        return False
    return False


_NO_SERIES = "series.csv: it is missing"


@dataclass
class DerivedFiles:
    folder: Path
    # This is None for a record alone.
    package: Path | None
    derived: Derived
    stamp: Stamp | None
    checks: Checks

    def check(self) -> None:
        stamp = self.stamp
        rules = stamp.rules if stamp else 1
        self._report(first(self._unlike_the_stamp()))
        if doubt := self._doubt(rules):
            # Otherwise a new record could escape the strict checks by posing as an old one.
            self._report([f"{STAMP}: {doubt}"])
            rules = RULES_VERSION
        if rules > RULES_VERSION:
            self.checks.unchecked.append("The tables and verdicts, which newer rules made. Upgrade fabrepro.")
            return
        with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
            render_data(
                self.derived.findings,
                layout_of(self.derived.findings),
                fresh := Path(name),
                extent_of(self.folder, stamp),
            )
            if rules < RULES_VERSION:
                self._under_older_rules(fresh, rules)
            else:
                self._under_these_rules(fresh)
        self._report(first(unlike_pictures(self.folder)))

    @property
    def _maker(self) -> str:
        version = self.stamp.fabrepro if self.stamp else FIRST_RELEASE
        return f"another build of fabrepro {version}" if version == __version__ else f"fabrepro {version}"

    @property
    def _is_same_code(self) -> bool:
        return self.stamp is not None and self.stamp.code == code_digest()

    @property
    def _raw_data(self) -> str:
        findings = self.derived.findings
        return count(len(findings.runs), "imported row" if findings.manifest.imported else "raw run")

    def _report(self, found: Iterator[str] | list[str], otherwise: str = "") -> None:
        named = [f"{RECORD}/{each}" if self.package else each for each in found]
        self.checks.differences += named
        if otherwise and not named:
            self.checks.passed.append(otherwise)

    def _unlike_the_stamp(self) -> Iterator[str]:
        present = {file.relative_to(self.folder).as_posix(): file for file in self._files()}
        for name, checksum in self.stamp.files.items() if self.stamp else ():
            if name not in present:
                if name.startswith("figures/"):
                    yield f"{name}: it is missing"
            elif sha256_of(present[name]) != checksum:
                yield f"{name}: it has changed since fabrepro wrote it"

    def _files(self) -> list[Path]:
        return [file for name in DERIVED for file in files_in(self.folder / name, refuses_links=False)]

    def _doubt(self, rules: int) -> str:
        """Say why the record cannot have been judged under the rules that it claims, if it cannot."""
        findings = self.derived.findings
        versions = [findings.manifest.versions, *(run.stored.versions for run in findings.runs)]
        is_first = all(each.get("fabrepro", FIRST_RELEASE) == FIRST_RELEASE for each in versions)
        verdicts = self.folder / "verdicts.json"
        text = verdicts.read_bytes() if verdicts.is_file() else b""
        if not self.stamp:
            is_stamped = (self.folder / STAMP).exists() or b'\n "rules": ' in text or not is_first
            return "it is missing or damaged. `fabrepro report` writes it" if is_stamped else ""
        if rules < 2 or (self._is_same_code and rules != RULES_VERSION):
            return f"fabrepro {self.stamp.fabrepro} did not have version {rules} of the rules"
        return ""

    def _under_these_rules(self, fresh: Path) -> None:
        data = DataComparison(self.folder, fresh, self.derived, self._is_same_code)
        found = data.differences()
        if not self.package and _NO_SERIES in found:
            found.remove(_NO_SERIES)
            self.checks.notes.append("There is no series.csv. `fabrepro report` writes it.")
        verdicts = count(len(self.derived.findings.claims) - len(self.derived.unjudged), "verdict")
        self._report(found, f"The tables and {verdicts} follow from {self._raw_data}.")
        if data.reworded:
            files = ", ".join(sorted(data.reworded))
            self.checks.not_comparable.append(f"The wording in {files}, since {self._maker} wrote it.")
        self._check_passages()
        # Once something differs, the report is bound to, and drawing it would only take time.
        if self.stamp and not self.checks.differences:
            self._check_reports(self.stamp)

    def _check_passages(self) -> None:
        """Check the passages that give verdicts, which needs none of the study's drawing code."""
        for name in ("report.html", "report.md"):
            if self._is_same_code:
                self._report(in_file(name, in_report(self.folder / name, self.derived)))
            elif not self.checks.differences:
                # Other code may word a report otherwise, but it cannot show other verdicts than it stored.
                shown = older_rules.unlike_verdicts(self.folder / name, self.folder, has_known_layout=False)
                self._report(in_file(name, shown))
        if self.package and (found := in_file(APPENDIX, in_appendix(self.package / APPENDIX, self.derived))):
            if self._is_same_code:
                self.checks.differences += found
            else:
                self.checks.not_comparable.append(f"The wording of {APPENDIX}, since {self._maker} wrote it.")

    def _check_reports(self, stamp: Stamp) -> None:
        if self.derived.lacks_functions:
            self.checks.not_comparable.append(
                f"The figures and most of the report, since {ANALYSIS} was not run. --yes runs it."
            )
            self._check_strays(set(stamp.files))
            return
        draws = stamp.libraries == libraries()
        found, names = differences(self.folder, self.derived.findings, stamp.extent, draws)
        if found and not self._is_same_code:
            self._leave_reports_unchecked()
            self._check_strays(set(stamp.files))
            return
        self._report(found, f"So do the report and its figures{'' if draws else ', as numbers'}.")
        if not draws:
            self.checks.not_comparable.append(
                "The figures' PNG and PDF files, since other versions of the libraries drew them."
            )
        self._check_strays(names)

    def _leave_reports_unchecked(self) -> None:
        self.checks.not_comparable.append(
            f"The report's wording, numbers and figures, since {self._maker} made them."
            " `fabrepro report` makes them again from the raw data."
        )

    def _check_strays(self, derived: set[str]) -> None:
        names = (file.relative_to(self.folder).as_posix() for file in self._files())
        strays = [name for name in names if name not in derived and name != STAMP]
        if self.package and self.stamp:
            self._report(first(f"{name}: the raw files give no such file" for name in strays))
        elif strays:
            self.checks.notes.append(f"Not made by fabrepro, and not checked: {', '.join(first(strays))}.")

    def _under_older_rules(self, fresh: Path, rules: int) -> None:
        checks = self.checks
        measured = older_rules.Measurements(self.folder, fresh, self.derived.findings, rules)
        found = measured.differences()
        which = "other measurements" if measured.metrics or measured.statuses else "measurements"
        self._report(found, f"The {which} in the CSV tables follow from {self._raw_data}.")
        checks.changed.append(
            f"The rules changed from version {rules}, in {self._maker}, to version {RULES_VERSION}."
        )
        if measured.metrics:
            checks.changed.append(
                f"Today's rules give other values for: {', '.join(sorted(measured.metrics))}."
            )
        checks.changed += first(f"The run {key} {change}" for key, change in measured.statuses.items())
        try:
            if not self.stamp:
                self._check_first_release(not (found or measured.metrics or measured.statuses))
            checks.verdicts = older_rules.side_by_side(self.folder, self.derived)
        except (*DAMAGE, FileNotFoundError):
            self._report(["verdicts.json: it is missing, damaged or not of this study"])
        checks.not_comparable.append("The stored verdicts and intervals, since their rules are gone.")
        self._leave_reports_unchecked()
        self._check_strays(set(self.stamp.files if self.stamp else unstamped_files(self.folder)))

    def _check_first_release(self, has_same_measurements: bool) -> None:
        found = older_rules.differences(self.folder, self.derived, has_same_measurements)
        self._report(found, "The reports show the stored verdicts.")
        if self.package:
            shown = older_rules.unlike_verdicts(self.package / APPENDIX, self.folder)
            self.checks.differences += in_file(APPENDIX, shown)

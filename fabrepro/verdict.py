"""What can be said of a claim, by the toolkit or by a reviewer."""

from typing import Literal, get_args

Verdict = Literal["supported", "partially supported", "not supported", "undecided"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

# Raise this with any change that can give the same raw data another number or verdict,
# and name the metrics that it changes in sharing/older_rules.py.
RULES_VERSION = 2

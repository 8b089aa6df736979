"""Tell which congestion control a kernel's name stands for. `bbr` is v1 on some kernels and v3 on others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

RELEASE = "/proc/sys/kernel/osrelease"
DEFAULT = "net.ipv4.tcp_congestion_control"
_AVAILABLE = "/proc/sys/net/ipv4/tcp_available_congestion_control"
_BBR_VERSION = "/sys/module/tcp_bbr/version"
# The lab adds the name of a kernel's source to the probe's results, under this key.
SOURCE = "kernel source"
# These are read back in every run.
FILES = (RELEASE, _AVAILABLE, _BBR_VERSION)

# These are the pacing and window gains in start-up, in 256ths. They are the same in v1 and v2.
_GAINS = {"bbr1": (739, 739), "bbr2": (739, 739), "bbr3": (710, 512)}
# Mainline's BBRv1 shows this much of its state, and the later versions show more.
_MAINLINE_STATE_BYTES = 20
BBRS = tuple(_GAINS)

MAINLINE = frozenset(
    "bbr1 bic cdg cubic dctcp highspeed htcp hybla illinois lp nv reno scalable vegas veno"  # noqa: SIM905
    " westwood yeah".split()
)
HOW_TO_GET = {
    name: f"BBRv{name[-1]} is in the {branch} branch of github.com/google/bbr, and not in mainline Linux."
    " The lab downloads and builds it, except with the profile quick, --no-bbr-kernels or FABREPRO_OFFLINE."
    for name, branch in (("bbr2", "v2alpha"), ("bbr3", "v3"))
}
KNOWN = MAINLINE.union(BBRS)
# A back end offers this if its kernels are the user's, which may have any other algorithm.
OTHERS = "*"
ANY = KNOWN | {OTHERS}

# This is what probe.py printed: the contents of FILES, the timer tick, and how each BBR starts.
ProbeResults = Mapping[str, str]


def probe(python: str) -> tuple[str, ...]:
    """Return the command that runs probe.py with this Python."""
    return python, "-I", "-S", "-c", Path(__file__).with_name("probe.py").read_text(), *FILES


def declared(probed: ProbeResults) -> dict[str, str]:
    """Return the kernel's name for each algorithm by a study's name for it, as the kernel declares them."""
    names = {name: name for name in probed.get(_AVAILABLE, "").split()}
    if names.pop("bbr", None):
        # Mainline's BBRv1 declares no version; the trees that replace it do.
        names.setdefault("bbr" + probed.get(_BBR_VERSION, "1"), "bbr")
    return names


def merged(first: ProbeResults, others: Iterable[ProbeResults]) -> ProbeResults:
    """Return the first kernel's results, with the other kernels' algorithms added, except for BBRs."""
    names = first.get(_AVAILABLE, "").split()
    for other in others:
        names += [name for name in other.get(_AVAILABLE, "").split() if not name.startswith("bbr")]
    return {**first, _AVAILABLE: " ".join(dict.fromkeys(names))}


def confirmed(probed: ProbeResults) -> dict[str, str]:
    """Return the declared algorithms, without any BBR that does not behave as the version it declares."""
    return {name: listed for name, listed in declared(probed).items() if not _doubt(name, listed, probed)}


def why_not(probed: ProbeResults) -> dict[str, str]:
    """Return why the kernel's BBR cannot be used as a version, by the name of that version."""
    names = declared(probed)
    kernel = f"On Linux {probed.get(RELEASE)}"
    reasons = {
        name: f"{kernel}, the version of '{kernel_name}' cannot be told: {doubt}."
        for name, kernel_name in names.items()
        if (doubt := _doubt(name, kernel_name, probed))
    }
    plain = next((name for name, kernel_name in names.items() if kernel_name == "bbr"), "bbr1")
    if plain != "bbr1" and "bbr1" not in names:
        reasons["bbr1"] = f"{kernel}, 'bbr' says that it is version {plain[3:]}."
    return reasons


def describe(probed: ProbeResults) -> str:
    """Explain how the version of each BBR was identified."""
    return "; ".join(
        f"{name} is '{listed}', which {_declaration(listed, probed)} and {_behaviour(listed, probed)}"
        for name, listed in confirmed(probed).items()
        if name in BBRS
    )


def _doubt(name: str, kernel_name: str, probed: ProbeResults) -> str:
    """Return why a BBR may not be the version that it declares, or "" if there is no doubt."""
    if not name.startswith("bbr"):
        return ""
    start_up = _start_up(kernel_name, probed)
    if name not in _GAINS or start_up[:2] != _GAINS[name]:
        return f"it {_declaration(kernel_name, probed)}, but {_behaviour(kernel_name, probed)}"
    if kernel_name == "bbr" and _BBR_VERSION not in probed and start_up[2] != _MAINLINE_STATE_BYTES:
        return "it declares no version, but keeps other state than mainline's BBRv1"
    return ""


def _start_up(kernel_name: str, probed: ProbeResults) -> tuple[int, ...]:
    """Return a BBR's pacing gain, window gain and size of state, or nothing if the probe saw none."""
    return tuple(map(int, probed.get(f"start-up of {kernel_name}", "").split()))


def _declaration(kernel_name: str, probed: ProbeResults) -> str:
    if kernel_name != "bbr":
        return "has the version in its name"
    return f"declares version {probed[_BBR_VERSION]}" if _BBR_VERSION in probed else "declares no version"


def _behaviour(kernel_name: str, probed: ProbeResults) -> str:
    if not (gains := _start_up(kernel_name, probed)):
        return "could not be watched as it starts"
    like = " and ".join(f"v{name[3:]}" for name, known in _GAINS.items() if known == gains[:2])
    return (
        f"starts with the gains of {like or 'no known version'} ({gains[0] / 256:.2f}, {gains[1] / 256:.2f})"
    )

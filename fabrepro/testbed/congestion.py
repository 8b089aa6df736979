"""Which congestion control a kernel's name stands for."""

from __future__ import annotations

from collections.abc import Mapping

_AVAILABLE = "/proc/sys/net/ipv4/tcp_available_congestion_control"
_BBR_VERSION = "/sys/module/tcp_bbr/version"
EVIDENCE = (_AVAILABLE, _BBR_VERSION)

# Without DCTCP, which needs a queue that marks ECN.
MAINLINE = frozenset(
    "bbr1 bic cdg cubic highspeed htcp hybla illinois lp nv reno scalable vegas veno"  # noqa: SIM905
    " westwood yeah".split()
)
HOW_TO_GET = {
    "bbr2": "BBRv2 is in the v2alpha branch of github.com/google/bbr, and not in mainline Linux.",
    "bbr3": "BBRv3 is in the v3 branch of github.com/google/bbr, and not in mainline Linux.",
}
KNOWN = MAINLINE.union(HOW_TO_GET)


def kernel_names(evidence: Mapping[str, str]) -> dict[str, str]:
    """From a study's names to the kernel's, given the contents of the EVIDENCE files."""
    names = {name: name for name in evidence.get(_AVAILABLE, "").split()}
    if names.pop("bbr", None):
        # Mainline's BBRv1 declares no version; the trees that replace it do.
        names["bbr" + evidence.get(_BBR_VERSION, "1")] = "bbr"
    return names

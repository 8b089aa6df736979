"""Whether FABRIC will grant a request, asked before anything is submitted."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from fabrepro.backends.fabric.account import Project, Site
from fabrepro.backends.fabric.shape import Shape
from fabrepro.errors import BadInput, Failure, suggest

# As people and as FABRIC's quotas call them.
_RESOURCES = {
    "cores": ("cores", "core"),
    "ram": ("GB of memory", "ram"),
    "disk": ("GB of disk", "disk"),
    "nic_basic": ("shared NICs", "sharednic_connectx_6"),
}
# These may look the roomiest, but are meant for classes.
_FOR_TEACHING = {"EDC", "EDUKY"}
_ASK = "The project's lead can ask for {} at https://portal.fabric-testbed.net."


def require_permissions(project: Project, shape: Shape) -> None:
    lacking = [tag for tag in shape.permissions() if project.tags.isdisjoint({tag, "VM.NoLimit"})]
    if lacking:
        cause = f"nodes with {shape.size()} need {' and '.join(lacking)}, which project {project.name} lacks"
        raise Failure(cause, _ASK.format("that") + " Lower rates and smaller buffers need no permission.")


def require_quota(left: Mapping[str, float], shape: Shape, hours: int) -> None:
    for resource, amount in shape.totals().items():
        unit, name = _RESOURCES[resource]
        if name in left and amount * hours > left[name]:
            cause = (
                f"{amount} {unit} for {hours} h take {amount * hours:,} of the project's quota "
                f"of {name} hours, and {max(left[name], 0):,.0f} are left"
            )
            raise Failure(cause, _ASK.format("more"))


def with_room(sites: Sequence[Site], shape: Shape, avoid: Collection[str]) -> list[str]:
    """The sites that fabrepro may pick, the roomiest first."""
    fitting = [
        site
        for site in sites
        if site.state == "Active"
        and site.name.upper() not in {*avoid, *_FOR_TEACHING}
        and not _shortage(site, shape)
    ]
    return [site.name for site in sorted(fitting, key=lambda site: (-site.free["cores"], site.name))]


def candidates(sites: Sequence[Site], named: str | None, shape: Shape, avoid: Collection[str]) -> list[str]:
    others = with_room(sites, shape, avoid)
    if not named:
        if not others:
            raise Failure("no FABRIC site has room for the slice", "Try again later.")
        return others
    by_name = {site.name.upper(): site for site in sites}
    if not (site := by_name.get(named.upper())):
        nearest = suggest(named, [name.lower() for name in by_name])
        raise BadInput(f"FABRIC has no site '{named}'", nearest)
    # The last two have some hosts in maintenance, or will have.
    is_open = site.state in ("Active", "PartMaint", "PreMaint")
    if trouble := _shortage(site, shape) if is_open else f"is not open (its state is {site.state})":
        elsewhere = f", or start a record at a site with room: {', '.join(others[:5])}" if others else ""
        raise Failure(f"{site.name} {trouble}", f"Try again later{elsewhere}.")
    return [site.name]


def _shortage(site: Site, shape: Shape) -> str:
    for resource, amount in shape.totals().items():
        if (free := max(site.free[resource], 0)) < amount:
            return f"is full: it has {free} {_RESOURCES[resource][0]} free, and the slice needs {amount}"
    return ""

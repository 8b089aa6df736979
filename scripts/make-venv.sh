#!/bin/sh
# Make .venv with the Python that is named, or else with the first one that is new enough.
set -eu

# FABlib needs a newer one than the rest.
if [ "${BACKEND:-}" = fabric ]; then minor=11; else minor=10; fi

.venv/bin/python -m pip --version >/dev/null 2>&1 && exit 0

# The system's own comes first: every user can read it, which may not hold for one in a home folder.
[ $# -gt 0 ] || set -- /usr/bin/python3 python3 python3.13 python3.12 python3.11 python3.10

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"
    elif [ -t 0 ]; then sudo "$@"
    else sudo -n "$@"
    fi
}

make_with_any() {
    for python; do
        if "$python" -c "import sys, ensurepip; sys.exit(sys.version_info < (3, $minor))" 2>/dev/null; then
            "$python" -m venv --clear .venv
            exit
        fi
    done
}

# Root can fix the first choice without asking anybody, and so tries no other yet.
if [ "$(id -u)" = 0 ]; then make_with_any "$1"; else make_with_any "$@"; fi
if command -v apt-get >/dev/null && as_root true 2>/dev/null; then
    echo 'Installing python3-venv' >&2
    as_root apt-get -qq update || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y python3-venv >/dev/null || true
fi
make_with_any "$@"
echo "fabrepro needs Python 3.$minor or later, with its venv module. Name one with PYTHON=, or run:" >&2
echo '  sudo apt-get install -y python3-venv' >&2
exit 1

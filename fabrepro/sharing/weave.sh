#!/bin/bash
# Rerun the study, and compare with the packaged record. LoomAI passes weave.json's arguments as variables,
# and a slice's name as $1, which goes unused: fabrepro names its own slice.
set -euo pipefail
cd "$(dirname "$0")"

# Run by hand, it takes the same defaults as in LoomAI.
for name in BACKEND SITE PROFILE REPEATS SEED WHERE; do
    [ -n "${!name+given}" ] || printf -v "$name" %s "$(python3 -I -c '
import json, sys
print(*(a["default"] for a in json.load(open("weave.json", "rb"))["args"] if a["name"] == sys.argv[1]))' "$name")"
done

# Only whoever runs this can consent, so that is never read from the package.
consent=
[ "${CONSENT-}" != yes ] || consent=--yes

if [ -x .venv/bin/fabrepro ] || ! command -v fabrepro >/dev/null; then
    PATH=$PWD/.venv/bin:$PATH
    wheel=$(echo software/fabrepro-*.whl)
    [ "$BACKEND" != fabric ] || wheel="${wheel}[fabric]"
    echo '### PROGRESS: Installing fabrepro'
    [ -x .venv/bin/pip ] || python3 -m venv .venv
    pip install --quiet --constraint requirements.txt "$wheel" || {
        echo 'The pinned versions cannot be installed here, so others are used.'
        pip install --quiet "$wheel"
    }
fi

[ "$BACKEND" = fabric ] || SITE=
label=$BACKEND${SITE:+-$SITE}${PROFILE:+-$PROFILE}${SEED:+-seed$SEED}
out=rerun-weave/${label//[^A-Za-z0-9+-]/-}

release() {
    for record in "$out" "$out"/*; do
        if compgen -G "$record/.held-*" >/dev/null; then
            echo '### PROGRESS: Giving the slice back'
            fabrepro release "$record" --force || echo "The slice is still held. Run: fabrepro release $record"
        fi
    done
}
trap release EXIT
# Stop signals the whole process group. bash then lets fabrepro end before it runs the traps.
trap 'exit 130' INT TERM

echo '### PROGRESS: Setting up'
fabrepro setup $consent --study study ${BACKEND:+"--backend=$BACKEND"} ${PROFILE:+"--profile=$PROFILE"}
echo '### PROGRESS: Running the study'
fabrepro reproduce study $consent "--out=$out" ${BACKEND:+"--backend=$BACKEND"} ${SITE:+"--site=$SITE"} \
    ${PROFILE:+"--profile=$PROFILE"} ${REPEATS:+"--repeats=$REPEATS"} ${SEED:+"--seed=$SEED"} \
    ${WHERE:+"--where=$WHERE"} || {
    status=$?
    [ -n "$consent" ] || [ $status != 2 ] || echo '### PROGRESS: If it asked for consent, read the code and set CONSENT=yes'
    exit $status
}
echo '### PROGRESS: Comparing with the packaged record'
# Several sites have a record each.
records=("$out"/record.json)
[ -e "${records[0]}" ] || records=("$out"/*/record.json)
fabrepro compare record "${records[@]%/record.json}" $consent "--out=$out-comparison" || {
    echo "### PROGRESS: The study has run, into $out, but could not be compared"
    exit 1
}
echo "### PROGRESS: Done. The comparison is in $out-comparison/report.html"

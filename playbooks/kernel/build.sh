#!/bin/sh
# build.sh NAME deb|rpm URL COMMIT [OPTION...]: make NAME.deb or NAME.rpm here, and then a .done beside it.
set -eu

name=$1 format=$2 url=$3 commit=$4
shift 4
here=$PWD
work=$here/$name.build
umask 022

exec 9>"$name.lock"
flock 9
[ ! -e "$name.$format.done" ] || exit 0

rm -rf "$work"
mkdir -p "$work/linux"
cd "$work/linux"
git init --quiet
git fetch --quiet --depth 1 -- "$url" "$commit"
git checkout --quiet --detach "$commit"

# The host's own configuration has the drivers that the host needs.
cp "/boot/config-$(uname -r)" .config
# The distribution's keys are not in the tree, and debug information fills a small disk.
scripts/config --set-str SYSTEM_TRUSTED_KEYS "" --set-str SYSTEM_REVOCATION_KEYS "" \
    --set-str MODULE_SIG_KEY certs/signing_key.pem --set-str LOCALVERSION "" --enable DEBUG_INFO_NONE
for option in DEBUG_INFO DEBUG_INFO_BTF DEBUG_INFO_DWARF4 DEBUG_INFO_DWARF5 \
    DEBUG_INFO_DWARF_TOOLCHAIN_DEFAULT LOCALVERSION_AUTO WERROR; do
    scripts/config --disable "$option"
done
set -- TCP_CONG_ADVANCED TCP_CONG_BBR TCP_CONG_HTCP NET_SCH_FQ NET_SCH_HTB NET_SCH_NETEM NET_SCH_TBF "$@"
for option; do
    grep -q "^CONFIG_$option=" .config || scripts/config --enable "$option"
done
make olddefconfig >"$work/log"
for option; do
    grep -q "^CONFIG_$option=" .config || { echo "This tree cannot turn on $option." >&2; exit 1; }
done

if ! make -j"$(nproc)" "LOCALVERSION=-fabrepro-$name" RPMOPTS="--define '_rpmdir $work'" \
    "bin$format-pkg" >>"$work/log" 2>&1; then
    tail -n 40 "$work/log" >&2
    echo "The whole log is $work/log." >&2
    exit 1
fi
case $format in
    deb) mv "$work"/linux-image-*"$name"_*.deb "$here/$name.deb" ;;
    rpm) mv "$work"/*/kernel-[0-9]*.rpm "$here/$name.rpm" ;;
esac
cd "$here"
rm -rf "$work"
echo "$url $commit" >"$name.$format.done"

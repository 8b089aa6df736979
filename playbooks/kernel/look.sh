#!/bin/sh
# Print as JSON the running release, the versions of BBR that it passes for, and whether it is on trial.
set -eu

for module in tcp_bbr tcp_bbr2 tcp_bbr3; do
    modprobe --quiet "$module" || true
done
# Mainline's BBRv1 declares no version; the trees that replace it do.
version=$(cat /sys/module/tcp_bbr/version 2>/dev/null || echo 1)

has=
for name in $(cat /proc/sys/net/ipv4/tcp_available_congestion_control); do
    # Where `bbr` is v3 the TCP stack around it has changed too, so nothing there counts as v1 or v2.
    case "$name:$version" in
        bbr:1) has="$has bbr1" ;;
        bbr:2 | bbr2:1) has="$has bbr2" ;;
        bbr:3 | bbr3:*) has="$has bbr3" ;;
    esac
done
has=$(echo $has | sed 's/[^ ][^ ]*/"&"/g; s/ /, /g')
on_trial=$(systemctl --quiet is-active fabrepro-kernel-trial && echo true || echo false)
printf '{"release": "%s", "has": [%s], "on_trial": %s}\n' "$(uname -r)" "$has" "$on_trial"

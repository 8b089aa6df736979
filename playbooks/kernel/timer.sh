#!/bin/sh
# A kernel that boots but has no network never panics, so a timer ends its trial.
#   timer.sh set SECONDS RELEASE    reboot this long after RELEASE starts
#   timer.sh clear                  prints "changed" if a timer was set
set -eu

name=fabrepro-kernel-trial
unit=/etc/systemd/system/$name.service

case $1 in
    set)
        cat >"$unit" <<UNIT
[Unit]
Description=Reboot unless the kernel on trial is accepted
DefaultDependencies=no
After=local-fs.target
ConditionKernelVersion=$3
[Service]
ExecStart=/bin/sh -c 'sleep $2 && systemctl reboot'
[Install]
WantedBy=sysinit.target
UNIT
        systemctl --quiet --no-reload enable "$name"
        ;;
    clear)
        if [ -e "$unit" ]; then
            systemctl --quiet --no-reload disable --now "$name"
            rm "$unit"
            echo changed
        fi
        ;;
esac

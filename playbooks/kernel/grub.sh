#!/bin/sh
# Debian's and Ubuntu's boot menu. Prints "changed" if it changes anything.
#   grub.sh keep RELEASE        make RELEASE the default, and cancel any trial
#   grub.sh try RELEASE OLD     boot RELEASE next time only
set -eu

menu=/boot/grub/grub.cfg
settings=/etc/default/grub.d/zz-fabrepro.cfg
wanted='GRUB_DEFAULT=saved
GRUB_SAVEDEFAULT=false
GRUB_DISABLE_SUBMENU=y
# The kernel and the initramfs both reboot, instead of waiting, when they cannot go on.
GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX panic=10"
# Ubuntu otherwise waits after a failed boot, and on cloud images tries without the initramfs first.
GRUB_RECORDFAIL_TIMEOUT=3
GRUB_FORCE_PARTUUID='

fail() {
    echo "$1" >&2
    exit 1
}

renew_menu() {
    output=$(update-grub 2>&1) || fail "$output"
    echo changed
}

# Prints the position and the id of a release's entry.
entry() {
    grep '^menuentry ' "$menu" | awk -F "'" -v id="gnulinux-$1-advanced-" '
        index($(NF - 1), id) == 1 { print NR - 1, $(NF - 1); found = 1; exit }
        END { exit !found }'
}

[ -f "$menu" ] || fail "There is no $menu: this host does not boot through GRUB."
if [ "$(cat "$settings" 2>/dev/null)" != "$wanted" ] || ! grep -q ' panic=10' "$menu"; then
    # Where GRUB cannot write, it cannot cross off a trial, and would boot a bad kernel for ever.
    case "$(grub-probe --target=abstraction /boot/grub)$(grub-probe --target=fs /boot/grub)" in
        ext2 | xfs | fat) ;;
        *) fail "GRUB cannot write to /boot/grub on LVM, RAID, Btrfs or ZFS, so it could not fall back." ;;
    esac
    mkdir -p "${settings%/*}"
    echo "$wanted" >"$settings"
    renew_menu
fi
entry "$2" >/dev/null || renew_menu
found=$(entry "$2") || fail "GRUB has no entry for $2."

case $1 in
    keep)
        state=$(grub-editenv - list | grep -E '^(saved_entry|next_entry|fallback)=.' || true)
        if [ "$state" != "saved_entry=${found#* }" ]; then
            grub-set-default "${found#* }"
            grub-editenv - unset next_entry fallback
            echo changed
        fi
        ;;
    try)
        # For a kernel that GRUB cannot even load. It takes only a position here.
        old=$(entry "$3") || fail "GRUB has no entry for $3."
        grub-editenv - set "fallback=${old%% *}"
        grub-reboot "${found#* }"
        echo changed
        ;;
esac

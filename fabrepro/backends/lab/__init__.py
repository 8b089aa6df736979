"""Make each run in a Linux guest of its own, in virtual time on this machine."""

"""Linux guests in virtual time on this machine, one for each run."""

"""Turn a study into self-contained runs. Nothing here has an effect on a machine."""

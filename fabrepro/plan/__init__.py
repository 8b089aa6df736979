"""From a study to self-contained runs. Nothing here has an effect on a machine."""

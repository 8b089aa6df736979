"""Programs that are copied to the hosts. They run as root, on Python 3.8 or later with no other library."""

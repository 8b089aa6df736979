"""These programs run as root on the hosts, with Python 3.8 or later and no other library.

A sweep can outlive an upgrade of fabrepro, so their file names and their JSON must not change.
"""

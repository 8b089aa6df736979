"""The ssh back end: hosts in an Ansible inventory."""

"""The ssh back end runs studies on the hosts of an Ansible inventory."""

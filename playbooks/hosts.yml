---
# Everything that the ssh back end does to its hosts. It passes the variables.
- name: Install the tools
  ansible.builtin.import_playbook: tools.yml
- name: Join the hosts
  ansible.builtin.import_playbook: network.yml
- name: Let the sweep run without a controller
  ansible.builtin.import_playbook: conductor.yml

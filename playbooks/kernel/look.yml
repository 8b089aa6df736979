---
- name: Read the release and which BBR it has
  ansible.builtin.script: "{{ playbook_dir | quote }}/kernel/look.sh"
  register: kernel_look
  changed_when: false

# As a fact, because the task above overwrites its result even where it is skipped.
- name: Note them
  ansible.builtin.set_fact:
    kernel_now: "{{ kernel_look.stdout_lines | select('match', '{') | last | from_json }}"

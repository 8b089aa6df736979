---
- name: Install packages, leaving the default kernel as it is
  block:
    - name: Run the package manager
      ansible.builtin.script: >-
        {{ playbook_dir | quote }}/kernel/packages.sh {{ kernel_family.format }} {{ kernel_install | map('quote') | join(' ') }}
      register: kernel_installed
      changed_when: "'changed' in kernel_installed.stdout_lines"
  always:
    # On Rocky, a new kernel makes itself the default.
    - name: Put the default back
      ansible.builtin.script: "{{ playbook_dir | quote }}/kernel/grubby.sh keep {{ kernel_old.release | quote }}"
      register: kernel_boot
      changed_when: "'changed' in kernel_boot.stdout_lines"
      when: ansible_facts.os_family == 'RedHat'

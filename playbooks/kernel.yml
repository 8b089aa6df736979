---
- name: Run a kernel that has the wanted BBR
  hosts: all
  become: "{{ login.stdout_lines[-1] | trim != '0' }}"
  gather_facts: false
  vars_files:
    - "{{ lookup('env', 'FABREPRO_KERNEL_PINS') or 'kernel/pins.yml' }}"
    - kernel/settings.yml
  module_defaults:
    ansible.builtin.reboot:
      # The usual `shutdown -r` fails on a host without D-Bus.
      reboot_command: /bin/systemctl reboot
      connect_timeout: 20
      reboot_timeout: "{{ kernel_trial_seconds | int + 900 }}"
  tasks:
    - name: Find out who logs in
      ansible.builtin.raw: id -u
      become: false
      register: login
      changed_when: false

    # A misspelt name would otherwise mean an hour's build of the pin.
    - name: Check the inventory's kernels
      ansible.builtin.assert:
        quiet: true
        that:
          - kernel_own is mapping
          - kernel_own.keys() | difference(kernel_pins.keys()) == []
          - kernel_own.values() | reject('mapping') | list == []
        fail_msg: "fabrepro_kernels must map bbr1, bbr2 or bbr3 to a source, as in {bbr2: {files: [v2.deb]}}."

    - name: Check what is asked for
      ansible.builtin.assert:
        quiet: true
        that:
          - fabrepro_kernel is defined
          - fabrepro_kernel is mapping or (fabrepro_kernel is string and fabrepro_kernel in kernel_pins)
          - kernel_wanted.keys() | difference(['bbr', 'release', 'package', 'files', 'git', 'commit', 'config']) == []
          - kernel_wanted.keys() | intersect(['release', 'package', 'files', 'git']) | length == 1
          - kernel_wanted.bbr | default('bbr1') in ['bbr1', 'bbr2', 'bbr3', 'any']
          - kernel_wanted.git is undefined or kernel_wanted.commit | default('') | string is match('[0-9a-f]{40}$')
          - kernel_wanted.package | default('none') | string is match('[A-Za-z0-9][^ ]*$')
          - kernel_wanted.release | default('0') | string is match('[0-9][^ /]*$')
          - kernel_wanted.files | default([]) is not string and kernel_wanted.files | default(['none']) != []
          - kernel_wanted.config | default([]) is not string
        fail_msg: >-
          Set fabrepro_kernel to bbr1, bbr2 or bbr3, or to a source. A source, also in fabrepro_kernels, is a mapping with
          one of `release` (as in uname -r), `package` (a name), `files` (a list) and `git` (with a `commit` of 40 digits),
          and optionally `bbr` and `config` (a list).

    # Rocky 8 has only Python 3.6.
    - name: Install a Python that Ansible can use
      ansible.builtin.raw: >-
        for python in python3 python3.12 python3.11 python3.9 python3.8; do
        $python -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && exit; done;
        echo installing; if command -v dnf; then dnf install -y python39;
        else apt-get update && apt-get install -y python3; fi
      register: kernel_python
      changed_when: "'installing' in kernel_python.stdout"

    - name: Learn the distribution
      ansible.builtin.setup:
        gather_subset: ["!all", "!min", distribution, platform]

    - name: Check the distribution
      ansible.builtin.assert:
        quiet: true
        that: ansible_facts.os_family in kernel_families
        fail_msg: This playbook knows Debian, Ubuntu and Rocky, and the host runs {{ ansible_facts.distribution }}.

    - name: Look at the kernel that is running
      ansible.builtin.import_tasks: kernel/look.yml

    # A block's condition is tested again for each task, and the block looks again.
    - name: Note whether it is on trial
      ansible.builtin.set_fact:
        kernel_was_on_trial: "{{ kernel_now.on_trial }}"

    - name: Leave a kernel whose trial was interrupted
      when: kernel_was_on_trial
      block:
        - name: Reboot into the default kernel
          ansible.builtin.reboot:

        - name: Cancel its timer
          ansible.builtin.script: "{{ playbook_dir | quote }}/kernel/timer.sh clear"
          changed_when: true

        - name: Look at the default kernel
          ansible.builtin.import_tasks: kernel/look.yml

        - name: Settle the default
          ansible.builtin.script: "{{ playbook_dir | quote }}/kernel/{{ kernel_family.boot }} keep {{ kernel_now.release | quote }}"
          changed_when: true

    - name: Change the kernel
      ansible.builtin.include_tasks: kernel/change.yml
      when:
        - not (kernel_any_v1 and 'bbr1' in kernel_now.has)
        - kernel_wanted.release | default('') != kernel_now.release or not kernel_passes

---
- name: Run a kernel that has the wanted BBR
  hosts: all
  become: true
  gather_facts: false
  vars_files:
    - kernel/pins.yml
    - kernel/settings.yml
  module_defaults:
    ansible.builtin.reboot:
      # The usual `shutdown -r` fails on a host without D-Bus.
      reboot_command: /bin/systemctl reboot
      connect_timeout: 20
      reboot_timeout: "{{ kernel_trial_seconds | int + 900 }}"
  tasks:
    - name: Check what is asked for
      ansible.builtin.assert:
        quiet: true
        that:
          - fabrepro_kernel is defined
          - fabrepro_kernel is mapping or (fabrepro_kernel is string and fabrepro_kernel in kernel_pins)
          - kernel_wanted.keys() | difference(['bbr', 'package', 'files', 'git', 'commit', 'config']) == []
          - kernel_wanted.keys() | intersect(['package', 'files', 'git']) | length == 1
          - kernel_bbr in ['bbr1', 'bbr2', 'bbr3']
          - kernel_wanted.git is undefined or kernel_wanted.commit | default('') is match('[0-9a-f]{40}$')
          - kernel_wanted.package | default('none') is match('[A-Za-z0-9][^ ]*$')
          - kernel_wanted.files | default([]) is not string and kernel_wanted.files | default(['none']) != []
        fail_msg: >-
          Set fabrepro_kernel to bbr1, bbr2 or bbr3, or to a mapping with one of `package` (a name),
          `files` (a list) and `git` (with a `commit` of 40 digits), and optionally `bbr` and `config`.

    # Rocky 8 comes with Python 3.6, which Ansible's modules cannot use.
    - name: Get a Python for Ansible
      ansible.builtin.raw: >-
        if command -v dnf && ! command -v python3.12 && ! python3 -c 'import sys; assert sys.version_info >= (3, 8)';
        then dnf install -y python3.12 && echo changed; fi
      register: kernel_python
      changed_when: "'changed' in kernel_python.stdout_lines"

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

    - name: Leave a kernel whose trial was interrupted
      when: kernel_now.on_trial
      block:
        - name: Reboot into the default kernel
          ansible.builtin.reboot:

        - name: Look at the default kernel
          ansible.builtin.import_tasks: kernel/look.yml

    # Every stock kernel has BBRv1, so the name bbr1 seldom needs another.
    - name: Change the kernel
      ansible.builtin.include_tasks: kernel/change.yml
      when: not (fabrepro_kernel == 'bbr1' and 'bbr1' in kernel_now.has)

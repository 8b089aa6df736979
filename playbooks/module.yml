---
# Load fabrepro_module.file with its `parameters`, in the place of the host's module of that `name`.
# With `source`, a folder that has a Kbuild file, compile it first, and on failure write the output to `errors`.
# With neither, undo that.
- name: A study's own kernel module
  hosts: all
  gather_facts: false
  become: "{{ login.stdout_lines[-1] | trim != '0' }}"
  any_errors_fatal: true
  vars:
    # Sockets that are closing hold a congestion control for up to a minute.
    functions: |
      PATH=$PATH:/usr/sbin:/sbin
      name=$2; [ -d "$1" ] || exit 0; cd "$1"; shift 2
      fail() { echo "$*" >&2; exit 1; }
      is_loaded() { [ -e "/sys/module/$name/initstate" ]; }
      unload() {
          for second in $(seq 75); do
              ! is_loaded || rmmod "$name" 2>/dev/null || { sleep 1; continue; }
              return
          done
          rmmod "$name"
      }
    arguments: "{{ ([fabrepro_home, fabrepro_module.name] + fabrepro_module.parameters | default([])) | map('quote') | join(' ') }}"
    # A terminal would mix a script's errors into its output.
    ansible_ssh_use_tty: false
  tasks:
    - name: Find out who logs in
      ansible.builtin.raw: id -u
      become: false
      register: login
      changed_when: false

    - name: Copy the module
      ansible.builtin.copy:
        src: "{{ fabrepro_module.file }}"
        dest: "{{ fabrepro_home }}/module.ko"
        mode: "0644"
      when: fabrepro_module.file is defined

    - name: Build the module
      when: fabrepro_module.source is defined
      block:
        - name: Look for the compiler and the kernel's headers
          ansible.builtin.raw: >-
            if command -v gcc && command -v make && test -e "/lib/modules/$(uname -r)/build/Makefile"; then echo ready;
            elif command -v apt-get; then echo "deb gcc make linux-headers-$(uname -r)";
            else echo "rpm gcc make elfutils-libelf-devel kernel-devel-$(uname -r)"; fi
          register: lacking
          changed_when: false

        - name: Install gcc, make and the running kernel's headers
          ansible.builtin.script: >-
            {{ playbook_dir | quote }}/kernel/packages.sh {{ lacking.stdout_lines[-1].split() | map('quote') | join(' ') }}
          when: lacking.stdout_lines[-1] | trim != 'ready'
          changed_when: true

        - name: Remove an earlier build
          ansible.builtin.file:
            path: "{{ fabrepro_home }}/module"
            state: absent

        - name: Copy the source
          ansible.builtin.copy:
            src: "{{ fabrepro_module.source }}/"
            dest: "{{ fabrepro_home }}/module/"
            mode: "0644"

        - name: Compile
          ansible.builtin.raw: sh -ec {{ (functions ~ script) | quote }} sh {{ arguments }}
          vars:
            script: |
              LC_ALL=C make -C "/lib/modules/$(uname -r)/build" M="$PWD/module" modules >module/log 2>&1
              cp "module/$name.ko" module.ko
          changed_when: true
          register: compiled
          ignore_errors: true

        - name: Collect the compiler's output
          ansible.builtin.fetch:
            src: "{{ fabrepro_home }}/module/log"
            dest: "{{ fabrepro_module.errors }}"
            flat: true
          when: compiled is failed

        - name: Check that it compiled
          ansible.builtin.assert:
            quiet: true
            that: compiled is not failed
            fail_msg: The module does not compile.

    # Two notes say how far this came, so that no more than that is undone.
    - name: Load the module
      ansible.builtin.raw: sh -ec {{ (functions ~ script) | quote }} sh {{ arguments }}
      vars:
        script: |
          rm -f module-displaced module-loaded
          found=$(modinfo -F name ./module.ko)
          [ "$found" = "$name" ] || fail "the file holds the module '$found', not $name"
          [ "$(modinfo -F filename "$name" 2>/dev/null)" != '(builtin)' ] || fail "$name is built into this kernel"
          for needed in $(modinfo -F depends ./module.ko | tr , ' '); do modprobe "$needed"; done
          if is_loaded; then touch module-displaced; unload; fi
          touch module-loaded
          insmod ./module.ko "$@" || fail "It was built for $(modinfo -F vermagic ./module.ko | cut -d' ' -f1), and this is $(uname -r)."
      when: fabrepro_module.file is defined or fabrepro_module.source is defined
      changed_when: true

    - name: Unload the module
      ansible.builtin.raw: sh -ec {{ (functions ~ script) | quote }} sh {{ arguments }}
      vars:
        script: |
          [ ! -e module-loaded ] || unload
          rm -f module-loaded
          [ ! -e module-displaced ] || modprobe "$name" || echo "The host's own $name is gone." >&2
          rm -f module-displaced
      when: fabrepro_module.file is undefined and fabrepro_module.source is undefined
      changed_when: true

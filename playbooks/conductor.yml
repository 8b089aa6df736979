---
# The programs that run the sweep, and a key with which one host starts them on the others.
# The private key is made on that host and never leaves it.
- name: Conductor and agents
  hosts: all
  gather_facts: false
  become: "{{ login.stdout_lines[-1] | trim != '0' }}"
  any_errors_fatal: true
  vars:
    is_conductor: "{{ inventory_hostname == fabrepro_conductor }}"
    agent: "{{ '' if login.stdout_lines[-1] | trim == '0' else 'sudo -n ' }}{{ fabrepro_home }}/python {{ fabrepro_home }}/agent.py"
  tasks:
    # Of two records that start together, the second fails here.
    - name: Mark the host as held
      ansible.builtin.command:
        argv:
          - sh
          - -ec
          - |
            umask 022
            mkdir -p "$1"
            if (set -C; echo "$2" >"$1/owner") 2>/dev/null; then echo changed; fi
            [ "$(cat "$1/owner")" = "$2" ] || { echo 'another record holds this host' >&2; exit 1; }
            ln -sf "$3" "$1/python"
          - sh
          - "{{ fabrepro_home }}"
          - "{{ fabrepro_owner }}"
          - "{{ ansible_facts.python.executable }}"
      register: mark
      changed_when: "'changed' in mark.stdout"

    - name: Copy the programs
      ansible.builtin.copy:
        src: "{{ fabrepro_programs_from }}/{{ item }}"
        dest: "{{ fabrepro_home }}/{{ item }}"
        mode: "0644"
      loop: "{{ ['agent.py', 'conductor.py', 'desk.py'] if is_conductor else ['agent.py'] }}"

    - name: Make the conductor's key
      ansible.builtin.command:
        argv:
          - sh
          - -ec
          - '[ -e "$1" ] || { ssh-keygen -q -t ecdsa -N "" -C "$2" -f "$1"; echo changed >&2; }; cat "$1.pub"'
          - sh
          - "{{ fabrepro_home }}/key"
          - "{{ fabrepro_key_mark }}"
      when: is_conductor
      register: key
      changed_when: "'changed' in key.stderr"

    - name: Let that key start the agent, from the experiment's network
      become: false
      ansible.builtin.lineinfile:
        path: ~/.ssh/authorized_keys
        regexp: " {{ fabrepro_key_mark }}$"
        line: restrict,from="{{ fabrepro_sources }}",command="{{ agent }}" {{ hostvars[fabrepro_conductor].key.stdout }}
        create: true
        mode: "0600"
      when: not is_conductor

# Install the package, watch a directory and run the daemon. Ansible has only checked the syntax of these tasks.
- name: Copy the reaper's package
  ansible.builtin.copy: {src: lock-reaper_0.4.0_all.deb, dest: /var/tmp/lock-reaper.deb, mode: "644"}
- name: Install it
  ansible.builtin.apt: {deb: /var/tmp/lock-reaper.deb}
- name: Watch the locks
  ansible.builtin.copy:
    content: "watch: [/run/lock/myapp]\n"
    dest: /etc/reaper/reaper.d/myapp.yaml
    mode: "644"
    validate: reaper check --syntax-only -c %s
  register: reaper_config
- name: Run the daemon
  ansible.builtin.service: {name: reaper, enabled: true, state: "{{ 'restarted' if reaper_config.changed else 'started' }}"}

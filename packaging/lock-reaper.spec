# For packaging/build-rpm, which stages the files.
%global __os_install_post %{nil}
%global _binary_payload w9.gzdio

Name: lock-reaper
Version: %{reaper_version}
Release: 1
Summary: Removes the lock files of dead jobs, and no others
License: MIT AND Apache-2.0 AND BSD-3-Clause
BuildArch: noarch
AutoReqProv: no
Requires: python3 >= 3.9, python3-psutil >= 5.8.0, python3-pyyaml >= 5.3.1, findutils
Recommends: python3-systemd
Provides: bundled(python3dist(watchdog)) = 6.0.0
Provides: bundled(python3dist(cronsim)) = 2.6

%description
Watches the directories where cron jobs keep their locks, removes a lock when
its owner is proven gone or it is past a time limit, and logs each removal.

%install
cp -a %{work}/staged/. %{buildroot}

%post
/usr/bin/python3 -m compileall -q -f /usr/lib/reaper
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    journalctl --update-catalog
    systemctl try-restart reaper.service 'reaper@*.service' || true
fi

%preun
if [ "$1" = 0 ]; then
    if [ -d /run/systemd/system ]; then
        systemctl stop reaper.service reaper-once.timer 'reaper@*.service' || true
        systemctl --quiet disable reaper.service reaper-once.timer reaper@.service || true
    fi
    find /usr/lib/reaper -name __pycache__ -prune -exec rm -r {} +
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
fi

%files -f %{work}/files
%dir /etc/reaper
%dir /etc/reaper/reaper.d
%config(noreplace) /etc/reaper/reaper.yaml

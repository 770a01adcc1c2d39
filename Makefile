PREFIX ?= /usr/local
UNITDIR ?= $(PREFIX)/lib/systemd/system
PYTHON ?= /usr/bin/python3

VENV := .venv
LIB := $(PREFIX)/lib/reaper
SHARE := $(PREFIX)/share
UNITS := reaper.service reaper@.service reaper-once.service reaper-once.timer
NEED := packaging/need-packages
# Release 0.3.0, which the tests and the benchmark run beside this code.
RELEASE_COMMIT := f261b2d
RELEASE := build/releases/$(RELEASE_COMMIT)
ZOO_PACKAGES := php-cli libfcgi-bin perl sudo cron openssh-client daemonize screen
PROGRAMS_ROOT ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lock-reaper/programs-$(firstword $(shell cksum tests/programs/build-root))
OLDEST_PYTHON := 3.9
NEWEST_PYTHON := 3.15
OLDEST := $(shell sed -n 's/^    "\([A-Za-z]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
VENDORED := $(filter watchdog==% cronsim==%,$(OLDEST))
TEST_PYTHON ?= $(VENV)/bin/python
# pytest exits 5 if TESTS selects nothing of one kind. The timeout only shows where a test hangs.
PYTEST = sh -c '"$$@" || test $$? = 5 -a -n "$(if $(TESTS),selected)"' sh $(TEST_PYTHON) -m pytest -o faulthandler_timeout=400
PARALLEL := --numprocesses auto --dist worksteal
SIDE_BY_SIDE := --numprocesses 4 --dist worksteal
PIP := -m pip install --quiet --disable-pip-version-check
# A plain path. The default is an import hook, which slows each of the thousands of Pythons that the tests start.
EDITABLE := --use-pep517 --config-settings editable_mode=compat --editable

.PHONY: help demo test test-tools test-long test-all lint generated test-oldest test-newest test-container test-producers root-tools test-programs guest test-vm zoo soak bench install uninstall deb rpm clean

define HELP
install, uninstall, deb, rpm, clean
demo            real jobs, a kill -9 and the reap, without installing
lint            ruff, strict mypy, and import-linter for the layers
generated       the man pages, the completion, the JSON Schema and the list of files to audit
test            the quick tests; needs the git history for the last release; those that need root skip without it
test-long       interleavings, most crashes of a removal, a short soak and zoo, a week of alarms, the packages
test-oldest     `test` under Python $(OLDEST_PYTHON) with the oldest dependencies; needs micromamba
test-newest     `test` under Python $(NEWEST_PYTHON); needs micromamba
test-container  `test` in a PID namespace with a container's capabilities; needs root
test-producers  each format against the real tool, and `reaper cron` against Debian's jobs; needs micromamba
test-programs   the catalogue against the real programs, and the sidecar under podman; needs root, and 4.5 GB in ~/.cache/lock-reaper
test-vm         the units, the package and NFS in an emulated Debian 12 guest; one at a time, 30 minutes or more
test-all        lint and every test target
zoo, soak       the whole zoo, and the long soak (RECOVERIES=100000)
bench           the benchmark (BENCH=section)
endef

help:
	@:$(info $(HELP))

$(VENV)/ready: pyproject.toml
	$(NEED) python3-venv python3-dev gcc libc6-dev pkg-config libsystemd-dev
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python $(PIP) $(EDITABLE) '.[journal,test,lint]'
	rm -f $(VENV)/lib/*/site-packages/distutils-precedence.pth # setuptools' own hook slows each start too
	touch $@

# Distributions lack these or have untested versions, so an installed reaper has copies that run on every Python.
build/vendor/ready: pyproject.toml
	$(NEED) python3-venv
	rm -rf build/vendor build/pip && $(PYTHON) -m venv build/pip
	build/pip/bin/python $(PIP) --no-compile --no-deps --target build/vendor $(VENDORED)
	rm -rf build/pip build/vendor/bin && touch $@
	test "$$(id -u)" != 0 || chown -R --reference=. build

# Unpacked rather than installed, which would start a server.
build/promtool/usr/bin/promtool:
	$(NEED) --unpack build/promtool promtool prometheus

build/sshd/usr/sbin/sshd:
	$(NEED) --unpack build/sshd openssh-server

build/php-fpm/php-fpm:
	$(NEED) php-cli
	$(NEED) --unpack $(@D) "php$$(php -r 'echo PHP_MAJOR_VERSION, ".", PHP_MINOR_VERSION;')-fpm"
	ln -sf $(CURDIR)/$(@D)/usr/sbin/php-fpm* $@

build/cronie/crond: tests/producers/build-cronie
	$(NEED) gcc libc6-dev debian-archive-keyring
	$< $(@D)

build/faketime/ready:
	$(NEED) --unpack $(@D) libfaketime
	touch $@

build/producers/ready: $(VENV)/ready Makefile
	command -v npm >/dev/null || $(NEED) npm
	$(VENV)/bin/python $(PIP) --upgrade --target build/producers/current 'filelock>=4' flufl.lock fasteners pid PySide6-Essentials
	$(VENV)/bin/python $(PIP) --upgrade --target build/producers/old 'filelock==3.12.*'
	rm -rf $(@D)/conda && micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(@D)/conda terraform rclone
	for package in $$(cut -d ' ' -f 1 tests/producers/cron-jobs | uniq); do $(NEED) --unpack $(@D)/debian $$package || exit; done
	npm install --silent --no-audit --no-fund --prefix build/producers proper-lockfile
	touch $@

$(RELEASE)/ready: | $(VENV)/ready
	$(NEED) git
	rm -rf $(@D) && mkdir -p $(@D)
	git archive $(RELEASE_COMMIT) reaper | tar -x -C $(@D)
	$(VENV)/bin/python -m compileall -q $(@D)/reaper
	touch $@

demo: $(VENV)/ready
	@$(NEED) procps
	@PATH="$(CURDIR)/$(VENV)/bin:$$PATH" docs/examples/demo.sh

test-tools: $(VENV)/ready build/vendor/ready $(RELEASE)/ready build/promtool/usr/bin/promtool build/sshd/usr/sbin/sshd
	$(NEED) php-cli php-symfony-console systemd git procps python3-psutil python3-yaml python3-systemd groff-base btrfs-progs gpg-agent gpgconf dirmngr dbus-daemon tini libwrap0 curl moreutils $(ZOO_PACKAGES)
	$(TEST_PYTHON) -m compileall -q reaper # or under PYTHONDONTWRITEBYTECODE, each run of the reaper would compile it

# Seen from the machine, the workers' own hosts are containers, so the two kinds of test cannot run side by side.
test: test-tools
	$(PYTEST) -m 'alone and not long' $(TESTS)
	$(PYTEST) $(SIDE_BY_SIDE) -m 'machine and not alone and not long' $(TESTS)
	$(PYTEST) --own-hosts $(PARALLEL) -m 'not long and not machine' $(TESTS)

test-long: test-tools build/php-fpm/php-fpm
	$(NEED) lintian rpm podman crun busybox-static
	$(PYTEST) --own-hosts $(PARALLEL) -m 'long and not machine' $(TESTS)
	$(PYTEST) $(SIDE_BY_SIDE) -m 'long and machine and not alone' $(TESTS)
	$(PYTEST) -m 'long and alone' $(TESTS)

# As a container runtime would start it: its own PIDs, and none of root's rights over the machine.
test-container: test-tools
	unshare --pid --fork --mount-proc --kill-child setpriv --bounding-set=-sys_admin,-sys_ptrace,-lease \
	    $(TEST_PYTHON) -m pytest -m 'not long' $(TESTS)

# One after the other, also under `make -j`: each needs the whole machine.
test-all:
	for target in lint test test-long test-producers test-oldest test-newest test-container test-programs test-vm; do \
	    $(MAKE) $$target || exit; done

# From conda-forge, whose Pythons have no pidfd. The oldest also goes without systemd-python.
build/python-%/ready: pyproject.toml $(VENV)/ready
	rm -rf $(@D) && micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(@D) python=$* pip
	$(@D)/bin/python $(PIP) $(EDITABLE) $(if $(filter $(OLDEST_PYTHON),$*),'.[test]' $(OLDEST),'.[test,journal]')
	touch $@

test-oldest: build/python-$(OLDEST_PYTHON)/ready
test-newest: build/python-$(NEWEST_PYTHON)/ready
test-oldest test-newest:
	$(MAKE) test TEST_PYTHON=$(CURDIR)/$(<D)/bin/python

generated: $(VENV)/ready
	$(VENV)/bin/python packaging/generate.py .

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test-producers: build/producers/ready build/cronie/crond build/faketime/ready
	$(NEED) php-cli php-symfony-lock liblockfile-bin lockfile-progs procmail mercurial git borgbackup rsnapshot sshfs openssh-sftp-server libglib2.0-0
	$(VENV)/bin/pytest --own-hosts $(PARALLEL) tests/producers $(TESTS)

root-tools:
	$(NEED) mmdebstrap debian-archive-keyring iproute2 e2fsprogs

test-programs: $(VENV)/ready build/vendor/ready root-tools
	$(NEED) podman runc
	test -d $(PROGRAMS_ROOT) || tests/programs/build-root $(PROGRAMS_ROOT)
	PROGRAMS_ROOT=$(PROGRAMS_ROOT) $(VENV)/bin/pytest tests/programs $(TESTS)

guest: root-tools
	$(NEED) qemu-system-x86 gcc libc6-dev
	tests/vm/run --build-only

# The guest upgrades from the package of the last release.
$(RELEASE).deb:
	rm -rf build/last && mkdir -p build/last $(@D) && git archive $(RELEASE_COMMIT) | tar -x -C build/last
	$(MAKE) -C build/last deb && mv build/last/dist/*.deb $@ && rm -rf build/last

test-vm: deb $(RELEASE)/ready $(RELEASE).deb guest
	tests/vm/run $(TESTS)

zoo: $(VENV)/ready build/php-fpm/php-fpm
	$(NEED) $(ZOO_PACKAGES)
	cd tests && ../$(VENV)/bin/python -m zoo $(SEED)

soak: $(VENV)/ready
	$(VENV)/bin/python tests/soak.py $(or $(RECOVERIES),100000)

# In an environment of its own, with no start-up hooks that would flatter the ratios to a bare Python.
# The release starts through a copy of the same script, which imports the package that lies beside it.
bench: $(VENV)/ready $(RELEASE)/ready
	$(NEED) systemd
	test -d build/bench || $(PYTHON) -m venv build/bench
	build/bench/bin/python $(PIP) --use-pep517 '.[journal]'
	rm -rf build/lib build/bench/lib/*/site-packages/*.pth
	cp build/bench/bin/reaper $(RELEASE)/launcher
	build/bench/bin/python tests/bench $(BENCH)

install: build/vendor/ready
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9) and "reaper needs Python 3.9 or later")'
	$(if $(DESTDIR),,$(NEED) python3-psutil python3-yaml python3-systemd)
	rm -rf "$(DESTDIR)$(LIB)"
	install -d "$(DESTDIR)$(LIB)" "$(DESTDIR)$(PREFIX)/bin" "$(DESTDIR)$(UNITDIR)"
	cp -R reaper build/vendor/watchdog* build/vendor/cronsim* "$(DESTDIR)$(LIB)"
	find "$(DESTDIR)$(LIB)" -name __pycache__ -prune -exec rm -r {} +
	$(PYTHON) -m compileall -q -d "$(LIB)" "$(DESTDIR)$(LIB)"
	chmod -R u=rwX,go=rX "$(DESTDIR)$(LIB)"
	sed 's|/usr/bin/python3|$(PYTHON)|' packaging/launcher | install -m 755 /dev/stdin "$(DESTDIR)$(PREFIX)/bin/reaper"
	for unit in $(UNITS); do \
	    sed 's|/usr/local/|$(PREFIX)/|' systemd/$$unit | install -m 644 /dev/stdin "$(DESTDIR)$(UNITDIR)/$$unit"; done
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/systemd/catalog" systemd/reaper.catalog
	install -D -m 644 -t "$(DESTDIR)$(SHARE)/reaper" config/*
	install -m 755 -t "$(DESTDIR)$(SHARE)/reaper" docs/examples/put-back.py
	install -D -m 644 -t "$(DESTDIR)$(SHARE)/man/man1" docs/man/reaper.1
	install -D -m 644 -t "$(DESTDIR)$(SHARE)/man/man5" docs/man/reaper.yaml.5
	cat LICENSE packaging/notices | install -D -m 644 /dev/stdin "$(DESTDIR)$(SHARE)/doc/lock-reaper/copyright"
	install -D -m 644 packaging/completion.bash "$(DESTDIR)$(SHARE)/bash-completion/completions/reaper"
	test -d "$(DESTDIR)/etc/reaper/reaper.d" || install -d "$(DESTDIR)/etc/reaper/reaper.d"
	test -e "$(DESTDIR)/etc/reaper/reaper.yaml" || test -L "$(DESTDIR)/etc/reaper/reaper.yaml" || \
	    install -m 644 config/reaper.yaml "$(DESTDIR)/etc/reaper/reaper.yaml"
ifeq ($(DESTDIR),)
	if test -d /run/systemd/system; then systemctl daemon-reload && journalctl --update-catalog; fi
	@echo "Next: 'sudo reaper setup' finds the jobs and their locks, asks, and starts to watch them."
endif

# The config stays.
uninstall:
ifeq ($(DESTDIR),)
	-if test -d /run/systemd/system; then systemctl stop 'reaper@*'; systemctl disable --now reaper reaper@.service reaper-once.timer; fi
endif
	rm -rf "$(DESTDIR)$(LIB)" "$(DESTDIR)$(SHARE)/reaper" "$(DESTDIR)$(SHARE)/doc/lock-reaper"
	rm -f "$(DESTDIR)$(PREFIX)/bin/reaper" $(UNITS:%="$(DESTDIR)$(UNITDIR)/%") \
	    "$(DESTDIR)$(PREFIX)/lib/systemd/catalog/reaper.catalog" "$(DESTDIR)$(SHARE)/bash-completion/completions/reaper" \
	    "$(DESTDIR)$(SHARE)/man/man1/reaper.1" "$(DESTDIR)$(SHARE)/man/man5/reaper.yaml.5"
ifeq ($(DESTDIR),)
	if test -d /run/systemd/system; then systemctl daemon-reload && journalctl --update-catalog; fi
endif

deb: build/vendor/ready
	packaging/build-deb

rpm: build/vendor/ready
	command -v rpmbuild >/dev/null || $(NEED) rpm
	packaging/build-rpm

clean:
	rm -rf $(VENV) build dist *.egg-info

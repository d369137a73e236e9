PYTHON ?= python3
BIN = .venv/bin
STUBS = .venv/stubs
# micropython-stubs has a package for each chip's official image. The ESP32's name has no suffix.
STUB_IMAGES = generic generic-s3 generic-c3 generic-c6
HASS = .venv/home-assistant
# The others are what its MQTT, Bluetooth, USB and iBeacon integrations import, at the versions in its manifests.
HASS_PACKAGES = homeassistant==2027.1.0 paho-mqtt==2.1.0 aiohasupervisor==0.12.0 aiousbwatcher==1.1.2 serialx==1.15.1 \
	bleak==3.1.0 bleak-retry-connector==4.7.1 bluetooth-adapters==2.4.0 bluetooth-auto-recovery==1.7.2 \
	bluetooth-data-tools==1.29.24 dbus-fast==5.2.0 habluetooth==10.0.1 ibeacon-ble==1.2.0

MIN_PYTHON = $(shell cat .python-version)
PYTHON_VERSION = $(shell $(PYTHON) -c 'import platform; print(platform.python_version())' 2>/dev/null)
PYTHON_IS_SUPPORTED = $(shell $(PYTHON) -c 'import sys; print("yes" * (sys.version_info >= tuple(map(int, "$(MIN_PYTHON)".split(".")))))' 2>/dev/null)

SCRIPTS = $(wildcard benchmarks/*.py)

.PHONY: demo test pytest lint benchmarks cost-table api-reference home-assistant

demo: .venv/installed
	$(BIN)/radiofix demo

# The type checks take minutes, and run while the tests wait for timers and other processes.
test: .venv/installed-dev $(STUBS)/installed
	$(MAKE) --jobs 2 --keep-going --no-print-directory lint pytest

# One BLAS thread for each worker, since idle ones spin and starve the other.
pytest: .venv/installed-dev
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev $(STUBS)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	nice $(BIN)/mypy
	for image in $(STUB_IMAGES); do \
		echo "Firmware, with the stubs of esp32-$$image:"; \
		MYPYPATH=$(STUBS)/$$image nice $(BIN)/mypy --config-file firmware/mypy.ini --custom-typeshed-dir $(STUBS) || exit 1; \
	done

# A script needs real data if the usage line in its docstring has the argument DIRECTORY.
benchmarks: .venv/installed-dev
	@failed=; for script in $(SCRIPTS); do \
		set --; \
		if grep -q '\.py DIRECTORY' $$script; then \
			if [ -z "$(DATA)" ]; then echo "== $$script: skipped, since it needs DATA=DIRECTORY"; continue; fi; \
			set -- "$(DATA)"; \
		fi; \
		echo "== $$script"; \
		PYTHONPATH="$(CURDIR)/tests" $(BIN)/python $$script "$$@" || failed="$$failed $$script"; \
	done; \
	if [ -n "$$failed" ]; then echo "Failed:$$failed" >&2; exit 1; fi

cost-table: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/cost_table.py --write

api-reference: .venv/installed
	$(BIN)/python docs/generate_api_reference.py

# Optional, since it installs 700 MB, some of which needs a C compiler and Rust.
home-assistant: .venv/installed-dev $(HASS)/installed
	$(BIN)/mypy --python-executable $(HASS)/bin/python --config-file= --strict --follow-imports=silent custom_components/radiofix
	$(BIN)/pytest tests/optional/home_assistant.py tests/optional/custom_integration.py tests/optional/proxies_end_to_end.py

$(HASS)/installed: Makefile | .venv/installed
	$(PYTHON) -m venv --clear $(HASS)
	$(HASS)/bin/pip install --quiet --disable-pip-version-check $(HASS_PACKAGES)
	touch $@

.venv/installed: pyproject.toml .python-version
	$(if $(PYTHON_IS_SUPPORTED),,$(error radiofix needs Python $(MIN_PYTHON) or later, and '$(PYTHON)' is $(or $(PYTHON_VERSION),not installed); run make PYTHON=python$(MIN_PYTHON)))
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --disable-pip-version-check $(PINS) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check $(PINS) --editable '.[dev]'
	touch $@

# The stubs replace the standard library and each other, so they get directories of their own.
$(STUBS)/installed: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --upgrade --target $(STUBS) 'micropython-stdlib-stubs==1.29.*'
	for image in $(STUB_IMAGES); do \
		$(BIN)/pip install --quiet --disable-pip-version-check --upgrade --no-deps --target $(STUBS)/$$image \
			"micropython-esp32-esp32-$$image-stubs==1.29.*" || exit 1; \
	done
	touch $@

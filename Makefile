# Each target does all the set-up that it needs, in .venv.
PYTHON ?= python3
VENV := .venv/bin/python

.PHONY: demo test bench lint native clean

demo: .venv/has-sluice
	$(VENV) examples/char_gru.py $(ARGS)

test: .venv/has-test
	@$(VENV) -m tools.run_tests $(ARGS)

bench: .venv/has-bench
	$(VENV) -m benchmarks $(ARGS)
ifndef ARGS
	$(VENV) -m benchmarks.checkpoints
	$(VENV) -m benchmarks.functionalize
	$(VENV) -m benchmarks.interfaces
endif

lint: .venv/has-lint
	$(VENV) -m ruff check
	$(VENV) -m ruff format --check
	$(VENV) -m mypy python/tf_sluice python/tf_sluice_command.py
	find cc -name '*.cc' -o -name '*.h' | xargs .venv/bin/clang-format --dry-run --Werror
	$(VENV) -m tools.pinned buildifier -mode=check -r .

native: .venv/has-tools
	$(VENV) -m tools.native

clean:
	rm -rf .venv build dist python/*.egg-info python/tf_sluice/*.so

.venv/has-tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(VENV) -m pip install --quiet build
	$(VENV) -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' \
		> .venv/tools.txt
	$(VENV) -m pip install --requirement .venv/tools.txt
	@touch $@

.venv/has-sluice: .venv/has-tools | native
	$(VENV) -m pip install --quiet --no-build-isolation --editable .
	@touch $@

.venv/has-test .venv/has-bench .venv/has-lint: .venv/has-%: .venv/has-tools | native
	$(VENV) -m pip install --quiet --no-build-isolation --editable '.[$*]'
	@touch $@

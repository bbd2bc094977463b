# Tests under sanitizers, fuzzers, the long soak and a check of machine code. Included by the Makefile.

FUZZERS ?= request npy safetensors tokens
FUZZ_SECONDS ?= 600
SOAK_SECONDS ?= 300
# Those of the serving tests that work the sockets, and put no bound on memory or speed.
WIRE_TESTS := *ToCloseItsEnd/cpu:*.Limits*Connection*/cpu:StreamTest.Answers*/cpu:StreamTest.Survives*/cpu

.PHONY: test-wgmma test-sanitizers fuzz soak

test: test-wgmma

test-wgmma: $(BUILD)/build.ninja $(PYTHON_ENV)/.ready ## Check that no kernel overwrites what wgmma is reading
	$(NINJA) gemmd_kernels
	$(PYTHON) kernels/tests/check_wgmma.py $(ENV)/bin/cuobjdump \
	  $$(find $(BUILD)/kernels/CMakeFiles/gemmd_hopper_kernels.dir -name '*.cu.o')

test-sanitizers: $(BUILD)/build.ninja ## Run tests under ASan, UBSan and TSan, and each fuzzer briefly
	$(NINJA) conformance_test serving_test gemmd-asan gemmd-tsan server_parts_asan server_parts_tsan
	GEMMD_TEST_SERVER=$(BUILD)/bin/gemmd-asan $(BUILD)/bin/conformance_test --gtest_brief=1 \
	  --gtest_filter='BadRequestTest.*/cpu:IndexingTest.*/cpu:LayoutTest.*/cpu:ViewTest.*/cpu:RandomRequestTest.Mutated*/cpu'
	for sanitizer in asan tsan; do \
	  GEMMD_TEST_SERVER=$(BUILD)/bin/gemmd-$$sanitizer TSAN_OPTIONS=halt_on_error=1:ignore_interceptors_accesses=1 \
	    $(BUILD)/bin/serving_test --gtest_brief=1 --gtest_filter='$(WIRE_TESTS)' || exit; \
	done
	$(BUILD)/bin/server_parts_asan --gtest_brief=1
	$(BUILD)/bin/server_parts_tsan --gtest_brief=1
	$(MAKE) --no-print-directory fuzz FUZZ_SECONDS=60 FUZZ_FLAGS='-seed=1 -runs=5000'

# What a fuzzer learns stays in its folder for the next run, and so does an input that fails.
fuzz: $(BUILD)/build.ninja ## Run each of FUZZERS for FUZZ_SECONDS
	$(NINJA) $(FUZZERS:%=%_fuzzer)
	for name in $(FUZZERS); do \
	  folder=$(BUILD)/fuzz/$$name; mkdir -p $$folder/corpus; \
	  $(BUILD)/bin/$${name}_fuzzer $$folder/corpus -artifact_prefix=$$folder/ -max_len=2048 \
	    -timeout=60 -max_total_time=$(FUZZ_SECONDS) $(FUZZ_FLAGS) 2>$$folder/log \
	    || { tail -n 80 $$folder/log; exit 1; }; \
	  echo "$$name: $$(grep '^Done' $$folder/log)"; \
	done

soak: $(BUILD)/build.ninja ## Run every kind of client at once for SOAK_SECONDS on each backend
	$(NINJA) gemmd soak_test
	GEMMD_SOAK_SECONDS=$(SOAK_SECONDS) $(BUILD)/bin/soak_test $(ARGS)

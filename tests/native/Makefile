# Builds the proofs into $(OUT). test_native_proofs.py drives it; by hand, for a longer run of a fuzzer:
#   make -C tests/native -j2 OUT=/tmp/proofs /tmp/proofs/address/fuzz_messages

CSRC := ../../csrc
CLANG ?= clang++
GCC ?= g++
FLAGS := -std=c++17 -g1 -pthread -ffp-contract=off -fno-omit-frame-pointer -MMD -I$(CSRC)
WARNINGS := -Wall -Wextra -Werror

CORE := $(patsubst $(CSRC)/%.cc,%.o,$(wildcard $(CSRC)/codecs/*.cc $(CSRC)/op/*.cc))
SUPPORT := network.o problem.o

vpath %.cc . $(CSRC)
.SECONDARY:
-include $(wildcard $(OUT)/*/*.d $(OUT)/*/*/*.d)

# ---- The core, once for each set of sanitizers

ADDRESS := -fsanitize=address,undefined -fno-sanitize-recover=all
THREAD := -fsanitize=thread

# The fuzzers steer by the core's coverage alone. Tracing comparisons would slow every kernel.
COVERED := $(ADDRESS) -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp

$(OUT)/address/core.pch: SANITIZERS := $(COVERED)
$(OUT)/address/system.pch: SANITIZERS := $(ADDRESS)
$(OUT)/thread/system.pch: SANITIZERS := $(THREAD)
$(OUT)/address/core.pch $(OUT)/address/system.pch $(OUT)/thread/system.pch: system.h
	@mkdir -p $(@D)
	$(CLANG) $(FLAGS) -O1 $(SANITIZERS) -fpch-instantiate-templates -x c++-header $< -o $@

$(addprefix $(OUT)/address/,$(CORE)): $(OUT)/address/%.o: %.cc $(OUT)/address/core.pch
	@mkdir -p $(@D)
	$(CLANG) $(FLAGS) $(WARNINGS) -O1 $(COVERED) -include-pch $(OUT)/address/core.pch -c $< -o $@

$(OUT)/address/%.o: %.cc $(OUT)/address/system.pch
	@mkdir -p $(@D)
	$(CLANG) $(FLAGS) $(WARNINGS) -O1 $(ADDRESS) -include-pch $(OUT)/address/system.pch -c $< -o $@

$(OUT)/thread/%.o: %.cc $(OUT)/thread/system.pch
	@mkdir -p $(@D)
	$(CLANG) $(FLAGS) $(WARNINGS) -O1 $(THREAD) -include-pch $(OUT)/thread/system.pch -c $< -o $@

$(OUT)/address/fuzz_%: $(addprefix $(OUT)/address/,fuzz_%.o $(CORE) $(SUPPORT))
	$(CLANG) $(ADDRESS) -fsanitize=fuzzer $^ -o $@

$(addprefix $(OUT)/address/,exchange faults kernels memory): %: %.o \
		$(addprefix $(OUT)/address/,$(CORE) $(SUPPORT))
	$(CLANG) $(ADDRESS) -rdynamic $^ -o $@

# Not under ThreadSanitizer, whose operator new cannot be replaced.
$(OUT)/address/memory: $(OUT)/address/scarcity.o

$(addprefix $(OUT)/thread/,exchange faults): %: %.o $(addprefix $(OUT)/thread/,$(CORE) $(SUPPORT))
	$(CLANG) $(THREAD) -rdynamic $^ -o $@

# ---- The link, against the release's sources in $(HOROVOD), by the compiler that builds both

ABI := $(GCC) $(FLAGS) -fsanitize=address
REAL := -isystem $(HOROVOD) -fno-access-control -Wno-invalid-offsetof
$(OUT)/gpu/%: REAL += -DHAVE_GPU=1 -DHAVE_CUDA=1 -isystem cuda

$(OUT)/abi/%.o: %.cc
	@mkdir -p $(@D)
	$(ABI) $(WARNINGS) -c $< -o $@

$(OUT)/abi/logging.o: $(HOROVOD)/logging.cc
	@mkdir -p $(@D)
	$(ABI) -c $< -o $@

$(OUT)/host/common.o $(OUT)/gpu/common.o: $(HOROVOD)/common.cc
	@mkdir -p $(@D)
	$(ABI) $(REAL) -c $< -o $@

$(OUT)/host/abi.o $(OUT)/gpu/abi.o: abi.cc
	@mkdir -p $(@D)
	$(ABI) $(WARNINGS) $(REAL) -c $< -o $@

$(OUT)/host/abi $(OUT)/gpu/abi: %/abi: %/abi.o %/common.o \
		$(addprefix $(OUT)/abi/,horovod/link.o horovod/idling.o scarcity.o logging.o)
	$(ABI) -rdynamic $^ -o $@ -ldl

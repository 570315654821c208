# Builds the fuzzer in the current folder, with the core linked in so that it can be seen into.
# Run as: make -f ROOT/test/fuzz/build.mk ROOT=ROOT
CLANG = clang
SANITIZERS = address,undefined
FLAGS = -std=gnu11 -O1 -gline-tables-only -pthread -fno-sanitize-recover=all

MODULE_SOURCE = $(ROOT)/src/ucs/tls/openssl.c
SOURCES = $(filter-out $(MODULE_SOURCE),$(wildcard $(addprefix $(ROOT)/,src/ucs/*/*.c src/ucp/*/*.c test/fuzz/*.c \
    $(foreach folder,base device self shm tcp,src/uct/$(folder)/*.c))))
OBJECTS = $(SOURCES:$(ROOT)/%.c=%.o)

fuzzer: $(OBJECTS) | liblaneway_openssl.so
	$(CLANG) $(FLAGS) -fsanitize=fuzzer,$(SANITIZERS) $^ -o $@

$(OBJECTS): %.o: $(ROOT)/%.c config.h
	@mkdir -p $(@D)
	$(CLANG) $(FLAGS) -fsanitize=fuzzer-no-link,$(SANITIZERS) -MMD -MP -D_GNU_SOURCE \
	    -I$(ROOT)/src -I. -c $< -o $@

# The fuzzer finds it through UCX_MODULE_DIR.
liblaneway_openssl.so: $(MODULE_SOURCE) $(wildcard $(ROOT)/src/ucs/tls/*.h)
	$(CLANG) $(FLAGS) -fsanitize=fuzzer-no-link,$(SANITIZERS) -D_GNU_SOURCE -I$(ROOT)/src \
	    -shared -fPIC $< -lssl -lcrypto -o $@

config.h:
	echo '#define PACKAGE_VERSION "fuzz"' >$@

-include $(OBJECTS:.o=.d)

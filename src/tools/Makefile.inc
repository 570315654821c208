# In a moved prefix the tools must still find their own libraries, and not the system's UCX.
TOOL_LINK_FLAGS = $(AM_LDFLAGS) \
    -Wl,-rpath,'$$ORIGIN'/`realpath -ms --relative-to='$(bindir)' '$(libdir)'`

bin_PROGRAMS += ucx_perftest
dist_man_MANS += src/tools/perftest/ucx_perftest.1
ucx_perftest_LDADD = libucp.la libuct.la libucs.la
ucx_perftest_LDFLAGS = $(TOOL_LINK_FLAGS)
ucx_perftest_SOURCES = \
    src/tools/json.h \
    src/tools/perftest/batch.c \
    src/tools/perftest/batch.h \
    src/tools/perftest/fail.c \
    src/tools/perftest/fail.h \
    src/tools/perftest/help.c \
    src/tools/perftest/help.h \
    src/tools/perftest/link.c \
    src/tools/perftest/link.h \
    src/tools/perftest/loop.c \
    src/tools/perftest/loop.h \
    src/tools/perftest/main.c \
    src/tools/perftest/memory.c \
    src/tools/perftest/memory.h \
    src/tools/perftest/messages.c \
    src/tools/perftest/messages.h \
    src/tools/perftest/options.c \
    src/tools/perftest/options.h \
    src/tools/perftest/output.c \
    src/tools/perftest/output.h \
    src/tools/perftest/params.c \
    src/tools/perftest/params.h \
    src/tools/perftest/rma.c \
    src/tools/perftest/rma.h \
    src/tools/perftest/run.c \
    src/tools/perftest/run.h \
    src/tools/perftest/stats.c \
    src/tools/perftest/stats.h \
    src/tools/perftest/thread.h \
    src/ucs/config/text.h

bin_PROGRAMS += ucx_info
dist_man_MANS += src/tools/info/ucx_info.1
ucx_info_LDADD = libucp.la libuct.la libucs.la -ldl
ucx_info_LDFLAGS = $(TOOL_LINK_FLAGS)
ucx_info_SOURCES = \
    src/tools/info/build.c \
    src/tools/info/child.c \
    src/tools/info/devices.c \
    src/tools/info/doctor.c \
    src/tools/info/info.h \
    src/tools/info/live.c \
    src/tools/info/main.c \
    src/tools/info/objects.c \
    src/tools/info/trial.c

# libNAME exports the names in src/NAME/libNAME.sym and src/compat/NAME.sym. It is never unloaded,
# since its thread and its fork handlers outlive dlclose.
LIBRARY_LDFLAGS = $(AM_LDFLAGS) -version-info 0:0:0 -Wl,-z,nodelete -Wl,-Bsymbolic-functions
# In a moved prefix the libraries must still find each other, and not the system's UCX.
# The second entry is padding: the loader reads past a final $ORIGIN, and valgrind reports that.
LIBRARY_LDFLAGS += -Wl,-rpath,'$$ORIGIN:$$ORIGIN/./././././././././././././.'

lib_LTLIBRARIES += libucs.la
libucs_la_SOURCES = \
    src/ucs/async/async.c \
    src/ucs/config/kinds.c \
    src/ucs/config/kinds.h \
    src/ucs/config/names.c \
    src/ucs/config/repair.c \
    src/ucs/config/repair.h \
    src/ucs/config/settings.c \
    src/ucs/config/sources.c \
    src/ucs/config/sources.h \
    src/ucs/config/table.c \
    src/ucs/config/table.h \
    src/ucs/container/extents.c \
    src/ucs/container/extents.h \
    src/ucs/container/map.c \
    src/ucs/container/pool.c \
    src/ucs/container/slab.c \
    src/ucs/container/slab.h \
    src/ucs/container/slots.h \
    src/ucs/log/log.c \
    src/ucs/memory/memory_type.c \
    src/ucs/net/acceptor.c \
    src/ucs/net/dialer.c \
    src/ucs/net/hello.c \
    src/ucs/net/wire.c \
    src/ucs/stats/counters.c \
    src/ucs/stats/inspect_wire.h \
    src/ucs/sys/copy.c \
    src/ucs/sys/fd.c \
    src/ucs/sys/file.c \
    src/ucs/sys/memcheck.h \
    src/ucs/sys/limits.c \
    src/ucs/sys/module.c \
    src/ucs/sys/socket.c \
    src/ucs/sys/system.c \
    src/ucs/sys/thread.c \
    src/ucs/sys/thread.h \
    src/ucs/sys/topology.c \
    src/ucs/sys/unix_socket.c \
    src/ucs/sys/unix_socket.h \
    src/ucs/tls/engine.h \
    src/ucs/tls/key.c \
    src/ucs/tls/tls.c \
    src/ucs/type/status.c
libucs_la_LIBADD = libcompat_ucs.la $(NUMA_LIBS) -ldl
# UCC's modules call pow, and count on libucs to have brought libm.
libucs_la_LDFLAGS = $(LIBRARY_LDFLAGS) -Wl,--no-as-needed,-lm -export-symbols libucs.exports
EXTRA_libucs_la_DEPENDENCIES = libucs.exports

if HAVE_OPENSSL
module_LTLIBRARIES += liblaneway_openssl.la
liblaneway_openssl_la_CPPFLAGS = $(AM_CPPFLAGS) $(OPENSSL_CPPFLAGS)
liblaneway_openssl_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
liblaneway_openssl_la_LDFLAGS = $(MODULE_LDFLAGS)
liblaneway_openssl_la_LIBADD = $(OPENSSL_LIBS)
liblaneway_openssl_la_SOURCES = src/ucs/tls/openssl.c
endif

libucs.exports: src/ucs/libucs.sym src/compat/ucs.sym
	$(AM_V_GEN)cat $(top_srcdir)/src/ucs/libucs.sym $(top_srcdir)/src/compat/ucs.sym >$@

CLEANFILES += libucs.exports
EXTRA_DIST += src/ucs/libucs.sym

# The services that modules may use.
PUBLIC_HEADERS_LIST += \
    src/ucs/async/async.h \
    src/ucs/config/settings.h \
    src/ucs/container/index.h \
    src/ucs/container/list.h \
    src/ucs/container/map.h \
    src/ucs/container/pool.h \
    src/ucs/log/log.h \
    src/ucs/net/acceptor.h \
    src/ucs/net/dialer.h \
    src/ucs/net/hello.h \
    src/ucs/net/wire.h \
    src/ucs/stats/counters.h \
    src/ucs/sys/arith.h \
    src/ucs/sys/copy.h \
    src/ucs/sys/fd.h \
    src/ucs/sys/file.h \
    src/ucs/sys/module.h \
    src/ucs/sys/socket.h \
    src/ucs/sys/system.h \
    src/ucs/sys/topology.h \
    src/ucs/tls/key.h \
    src/ucs/tls/tls.h

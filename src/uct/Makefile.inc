lib_LTLIBRARIES += libuct.la
libuct_la_SOURCES = \
    src/uct/base/base.h \
    src/uct/base/heap.c \
    src/uct/base/region.c \
    src/uct/base/transport.c \
    src/uct/self/self.c \
    src/uct/shm/bulk.c \
    src/uct/shm/cma.c \
    src/uct/shm/doorbell.h \
    src/uct/shm/link.c \
    src/uct/shm/mapping.c \
    src/uct/shm/poll.c \
    src/uct/shm/process.c \
    src/uct/shm/process.h \
    src/uct/shm/ring.h \
    src/uct/shm/segments.c \
    src/uct/shm/send.c \
    src/uct/shm/shm.c \
    src/uct/shm/shm.h \
    src/uct/shm/stores.c \
    src/uct/tcp/address.c \
    src/uct/tcp/keepalive.c \
    src/uct/tcp/link.c \
    src/uct/tcp/netdev.c \
    src/uct/tcp/receive.c \
    src/uct/tcp/send.c \
    src/uct/tcp/tcp.c \
    src/uct/tcp/tcp.h
libuct_la_LIBADD = libuct_device.la libcompat_uct.la libucs.la
libuct_la_LDFLAGS = $(LIBRARY_LDFLAGS) -export-symbols libuct.exports
EXTRA_libuct_la_DEPENDENCIES = libuct.exports

libuct.exports: src/uct/libuct.sym src/compat/uct.sym
	$(AM_V_GEN)cat $(top_srcdir)/src/uct/libuct.sym $(top_srcdir)/src/compat/uct.sym >$@

CLEANFILES += libuct.exports
EXTRA_DIST += src/uct/libuct.sym

PUBLIC_HEADERS_LIST += \
    src/uct/api/region.h \
    src/uct/api/transport.h \
    src/uct/api/transport_optional.h

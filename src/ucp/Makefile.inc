lib_LTLIBRARIES += libucp.la
libucp_la_SOURCES = \
    src/ucp/am/am.c \
    src/ucp/am/am.h \
    src/ucp/core/cm.c \
    src/ucp/core/cm.h \
    src/ucp/core/cm_client.c \
    src/ucp/core/cm_listener.c \
    src/ucp/core/cm_state.h \
    src/ucp/core/config.c \
    src/ucp/core/conn.c \
    src/ucp/core/conn.h \
    src/ucp/core/connect.c \
    src/ucp/core/context.c \
    src/ucp/core/context.h \
    src/ucp/core/deprecated.c \
    src/ucp/core/ep.c \
    src/ucp/core/ep.h \
    src/ucp/core/ep_close.c \
    src/ucp/core/inspect.c \
    src/ucp/core/inspect.h \
    src/ucp/core/lanes.c \
    src/ucp/core/lanes.h \
    src/ucp/core/packed.c \
    src/ucp/core/packed.h \
    src/ucp/core/progress.c \
    src/ucp/core/request.c \
    src/ucp/core/request.h \
    src/ucp/core/snapshot.c \
    src/ucp/core/types.h \
    src/ucp/core/wakeup.c \
    src/ucp/core/worker.c \
    src/ucp/core/worker.h \
    src/ucp/device/atomic.c \
    src/ucp/device/buffer.c \
    src/ucp/device/context.c \
    src/ucp/device/device.h \
    src/ucp/device/ipc.c \
    src/ucp/device/relay.c \
    src/ucp/dt/buffer.c \
    src/ucp/dt/buffer.h \
    src/ucp/dt/segments.c \
    src/ucp/dt/segments.h \
    src/ucp/proto/events.c \
    src/ucp/proto/message.c \
    src/ucp/proto/message.h \
    src/ucp/proto/receive.c \
    src/ucp/proto/send.c \
    src/ucp/proto/transfer.h \
    src/ucp/proto/wire.h \
    src/ucp/rma/atomic.c \
    src/ucp/rma/memory.c \
    src/ucp/rma/memory.h \
    src/ucp/rma/order.c \
    src/ucp/rma/put_get.c \
    src/ucp/rma/rkey.c \
    src/ucp/rma/rma.h \
    src/ucp/rma/target.c \
    src/ucp/stream/stream.c \
    src/ucp/stream/stream.h \
    src/ucp/tag/backlog.c \
    src/ucp/tag/match.c \
    src/ucp/tag/match.h \
    src/ucp/tag/tag.c \
    src/ucp/tag/tag.h
libucp_la_LIBADD = libcompat_ucp.la libuct.la libucs.la
libucp_la_LDFLAGS = $(LIBRARY_LDFLAGS) -export-symbols libucp.exports
EXTRA_libucp_la_DEPENDENCIES = libucp.exports

libucp.exports: src/ucp/libucp.sym src/compat/ucp.sym
	$(AM_V_GEN)cat $(top_srcdir)/src/ucp/libucp.sym $(top_srcdir)/src/compat/ucp.sym >$@

CLEANFILES += libucp.exports
EXTRA_DIST += src/ucp/libucp.sym

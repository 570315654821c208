# Each libcompat_NAME.la becomes part of libNAME, which also exports the names in NAME.sym.
noinst_LTLIBRARIES += libcompat_ucs.la libcompat_uct.la libcompat_ucp.la
EXTRA_DIST += src/compat/ucs.sym src/compat/uct.sym src/compat/ucp.sym src/compat/ucm.sym

libcompat_ucs_la_SOURCES = \
    src/compat/compat.h \
    src/compat/class.c \
    src/compat/clock.c \
    src/compat/config.h \
    src/compat/config_lists.c \
    src/compat/config_scalars.c \
    src/compat/config_table.c \
    src/compat/load_only.c \
    src/compat/log.c \
    src/compat/mpool.c \
    src/compat/names.c \
    src/compat/objects.h \
    src/compat/pgtable.c \
    src/compat/socket.c \
    src/compat/string.c \
    src/compat/system.c

libcompat_uct_la_CPPFLAGS = $(AM_CPPFLAGS) -DCOMPAT_LIBUCT
libcompat_uct_la_SOURCES = src/compat/components.c src/compat/load_only.c

libcompat_ucp_la_SOURCES = src/compat/device.c

lib_LTLIBRARIES += libucm.la
libucm_la_SOURCES = src/compat/ucm.c
libucm_la_LDFLAGS = $(AM_LDFLAGS) -version-info 0:0:0 -export-symbols $(top_srcdir)/src/compat/ucm.sym
EXTRA_libucm_la_DEPENDENCIES = src/compat/ucm.sym

# One make for the whole tree: each part adds its own targets from its Makefile.inc.
ACLOCAL_AMFLAGS = -I config/m4
# test/Makefile.am builds nothing: it only runs the tests.
SUBDIRS = . test

AM_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir)/src
# Merged loads of fields that were just stored would wait for the last store into a ring.
AM_CFLAGS = -std=gnu11 -pthread -fno-semantic-interposition -fno-plt -fno-tree-slp-vectorize \
    $(WARN_FLAGS) $(SANITIZER_FLAGS)
AM_CXXFLAGS = -std=gnu++17 -pthread $(WARN_FLAGS) $(SANITIZER_FLAGS)
AM_LDFLAGS = -pthread $(SANITIZER_FLAGS)

# Loadable modules sit beside the libraries, so a moved prefix still finds them.
moduledir = $(libdir)/laneway
MODULE_LDFLAGS = $(AM_LDFLAGS) -module -avoid-version -Wl,-rpath,'$$ORIGIN/..'
pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = ucx.pc

lib_LTLIBRARIES =
module_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
bin_PROGRAMS =
noinst_PROGRAMS =
check_PROGRAMS =
bin_SCRIPTS =
dist_bin_SCRIPTS =
dist_man_MANS =
CLEANFILES =
EXTRA_DIST = LICENSE autogen.sh

# Installed as $(includedir)/ucp/api/ucp.h and so on: paths from the top, each starting with src/.
PUBLIC_HEADERS_LIST =
EXTRA_DIST += $(PUBLIC_HEADERS_LIST)

install-data-local:
	for header in $(PUBLIC_HEADERS_LIST); do \
	    target="$(DESTDIR)$(includedir)/$${header#src/}"; \
	    cmp -s "$(top_srcdir)/$$header" "$$target" && continue; \
	    $(MKDIR_P) "$${target%/*}" && $(INSTALL_HEADER) "$(top_srcdir)/$$header" "$$target" || exit 1; \
	done

# libtool links a module again as it installs it, so a parallel install must do the libraries
# first. Naming the target through a variable keeps automake's own rule for it.
INSTALL_MODULES = install-moduleLTLIBRARIES
$(INSTALL_MODULES): install-libLTLIBRARIES

uninstall-local:
	for header in $(PUBLIC_HEADERS_LIST); do rm -f "$(DESTDIR)$(includedir)/$${header#src/}"; done

# Builds the tests without running them.
.PHONY: check-programs
check-programs: $(check_LTLIBRARIES) $(check_PROGRAMS)

include src/headers.inc
include src/ucs/Makefile.inc
include src/uct/Makefile.inc
include src/uct/device/Makefile.inc
include src/uct/verbs/Makefile.inc
include src/ucp/Makefile.inc
include src/compat/Makefile.inc
include src/tools/Makefile.inc
include src/tools/run/Makefile.inc
include test/gtest/Makefile.inc
include test/faults/Makefile.inc
include test/doubles/Makefile.inc
include test/gpu/Makefile.inc
include test/verbs/Makefile.inc
include test/abi/Makefile.inc
include examples/Makefile.inc
include contrib/packaging/Makefile.inc

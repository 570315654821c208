# Both of these serve programs that have a sanitizer of their own or none, so they get none.
RUN_CFLAGS = -std=gnu11 $(WARN_FLAGS)

bin_PROGRAMS += laneway-run
dist_man_MANS += src/tools/run/laneway-run.1
laneway_run_SOURCES = src/tools/run/main.c
laneway_run_CPPFLAGS = $(AM_CPPFLAGS) \
    -DLIBDIR_FROM_BINDIR=\"$(shell realpath -ms --relative-to='$(bindir)' '$(libdir)')\" \
    -DBINDIR_FROM_LIBDIR=\"$(shell realpath -ms --relative-to='$(libdir)' '$(bindir)')\"
laneway_run_CFLAGS = $(RUN_CFLAGS)
laneway_run_LDFLAGS =
$(laneway_run_OBJECTS): Makefile

preloaddir = $(moduledir)/run
preload_LTLIBRARIES = preload.la
preload_la_SOURCES = \
    src/tools/run/alias.c \
    src/tools/run/needed.c \
    src/tools/run/preload.c \
    src/tools/run/elf_files.h
preload_la_CFLAGS = $(RUN_CFLAGS) -fvisibility=hidden
preload_la_LDFLAGS = -module -avoid-version
preload_la_LIBADD = -ldl

# laneway-run puts this folder on the path when $(bindir) also holds other programs.
UCX_TOOLS = ucx_info ucx_perftest

install-exec-local:
	$(MKDIR_P) "$(DESTDIR)$(preloaddir)/bin"
	way=`realpath -ms --relative-to='$(preloaddir)/bin' '$(bindir)'` && for tool in $(UCX_TOOLS); do \
	    ln -sf "$$way/$$tool" "$(DESTDIR)$(preloaddir)/bin/$$tool" || exit 1; \
	done

uninstall-hook:
	for tool in $(UCX_TOOLS); do rm -f "$(DESTDIR)$(preloaddir)/bin/$$tool"; done

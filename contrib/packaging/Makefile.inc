cmakedir = $(libdir)/cmake/ucx
cmake_DATA = ucx-config.cmake
dist_cmake_DATA = contrib/packaging/ucx-config-version.cmake
EXTRA_DIST += contrib/packaging/ucx-config.cmake.in contrib/packaging/laneway.spec.in
CLEANFILES += ucx-config.cmake

# Made here and not by configure, which leaves ${prefix} unexpanded.
ucx-config.cmake: contrib/packaging/ucx-config.cmake.in Makefile
	$(AM_V_GEN)sed -e 's|@libdir[@]|$(libdir)|' -e 's|@includedir[@]|$(includedir)|' \
	    $(top_srcdir)/contrib/packaging/ucx-config.cmake.in >$@

# The tarball holds every file under version control, whether or not a target names it. MANIFEST
# keeps that list for a tarball made from a tarball.
dist-hook:
	if test -e "$(top_srcdir)/.git"; then git -C "$(top_srcdir)" ls-files; \
	else cat "$(top_srcdir)/MANIFEST"; fi >"$(distdir)/MANIFEST"
	while read -r file; do \
	    test -e "$(distdir)/$$file" || { $(MKDIR_P) "$$(dirname "$(distdir)/$$file")" && \
	        cp -p "$(top_srcdir)/$$file" "$(distdir)/$$file"; } || exit 1; \
	done <"$(distdir)/MANIFEST"
	sed 's|@VERSION[@]|$(VERSION)|' $(top_srcdir)/contrib/packaging/laneway.spec.in \
	    >"$(distdir)/laneway.spec"

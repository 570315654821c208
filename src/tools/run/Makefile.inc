bin_SCRIPTS += laneway-run
dist_man_MANS += src/tools/laneway-run.1
EXTRA_DIST += src/tools/laneway-run.in
CLEANFILES += laneway-run

# The script holds only the way from bindir to libdir, so a moved prefix still works.
laneway-run: src/tools/laneway-run.in Makefile
	$(AM_V_GEN)libdir=`realpath -ms --relative-to='$(bindir)' '$(libdir)'` && \
	    sed -e "s|@RELATIVE_LIBDIR[@]|$$libdir|" -e 's|@VERSION[@]|$(VERSION)|' \
	        $(srcdir)/src/tools/laneway-run.in >$@.tmp && chmod +x $@.tmp && mv $@.tmp $@

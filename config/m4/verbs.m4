# The verbs module links libibverbs and librdmacm. A machine without them only goes without the module.
AC_DEFUN([LANEWAY_VERBS], [
AC_ARG_WITH([verbs],
    [AS_HELP_STRING([--with-verbs@<:@=DIR@:>@], [build the RDMA transport (default: if found)])],
    [], [with_verbs=check])
AS_CASE([$with_verbs], [yes|no|check], [],
    [VERBS_CPPFLAGS="-isystem $with_verbs/include" VERBS_LIBS="-L$with_verbs/lib"])

verbs_note="no (--without-verbs)"
AS_IF([test "$with_verbs" != no], [
    verbs_saved_flags=$CPPFLAGS verbs_saved_libs=$LIBS
    VERBS_LIBS="$VERBS_LIBS -lrdmacm -libverbs"
    CPPFLAGS="$CPPFLAGS $VERBS_CPPFLAGS" LIBS="$VERBS_LIBS $LIBS"
    AC_MSG_CHECKING([for libibverbs and librdmacm])
    AC_LINK_IFELSE(
        [AC_LANG_PROGRAM([[#include <infiniband/verbs.h>
                           #include <linux/userfaultfd.h>
                           #include <rdma/rdma_cma.h>]],
            [[return ibv_is_fork_initialized() + rdma_establish(0) + UFFD_USER_MODE_ONLY;]])],
        [verbs_note=yes],
        [verbs_note="no (it needs rdma-core 35 and Linux 5.11's headers: install libibverbs-dev and librdmacm-dev)"])
    AC_MSG_RESULT([${verbs_note%% *}])
    CPPFLAGS=$verbs_saved_flags LIBS=$verbs_saved_libs
    AS_IF([test "$verbs_note" != yes && test "$with_verbs" != check],
        [AC_MSG_ERROR([verbs: $verbs_note])])
])
AS_IF([test "$verbs_note" = yes], [AC_DEFINE([HAVE_VERBS], [1], [The verbs transport is built])])
AC_SUBST([VERBS_CPPFLAGS])
AC_SUBST([VERBS_LIBS])
AM_CONDITIONAL([HAVE_VERBS], [test "$verbs_note" = yes])
LANEWAY_SUMMARY([verbs], [$verbs_note])
])

# The module for UCX_ENCRYPT=y links OpenSSL. Nothing else does, or loads it unasked.
AC_DEFUN([LANEWAY_OPENSSL], [
AC_ARG_WITH([openssl],
    [AS_HELP_STRING([--with-openssl@<:@=DIR@:>@], [build encryption (default: if found)])],
    [], [with_openssl=check])
AS_CASE([$with_openssl], [yes|no|check], [],
    [OPENSSL_CPPFLAGS="-isystem $with_openssl/include" OPENSSL_LIBS="-L$with_openssl/lib"])

openssl_note="no (--without-openssl)"
AS_IF([test "$with_openssl" != no], [
    openssl_saved_flags=$CPPFLAGS openssl_saved_libs=$LIBS
    OPENSSL_LIBS="$OPENSSL_LIBS -lssl -lcrypto"
    CPPFLAGS="$CPPFLAGS $OPENSSL_CPPFLAGS" LIBS="$OPENSSL_LIBS $LIBS"
    AC_MSG_CHECKING([for OpenSSL 3])
    AC_LINK_IFELSE(
        [AC_LANG_PROGRAM([[#include <openssl/ssl.h>]],
            [[return OPENSSL_version_major() + OPENSSL_atexit(0) + !SSL_CTX_new(TLS_method());]])],
        [openssl_note=yes],
        [openssl_note="no (it needs OpenSSL 3: install libssl-dev)"])
    AC_MSG_RESULT([${openssl_note%% *}])
    CPPFLAGS=$openssl_saved_flags LIBS=$openssl_saved_libs
    AS_IF([test "$openssl_note" != yes && test "$with_openssl" != check],
        [AC_MSG_ERROR([encryption: $openssl_note])])
])
AC_SUBST([OPENSSL_CPPFLAGS])
AC_SUBST([OPENSSL_LIBS])
AM_CONDITIONAL([HAVE_OPENSSL], [test "$openssl_note" = yes])
LANEWAY_SUMMARY([encryption], [$openssl_note])
])

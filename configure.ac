AC_PREREQ([2.69])
AC_INIT([laneway], [0.1.0])
AC_CONFIG_AUX_DIR([config/aux])
AC_CONFIG_MACRO_DIR([config/m4])
AC_CONFIG_HEADERS([config.h])
AC_PREFIX_DEFAULT([/opt/laneway])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar])
AM_SILENT_RULES([yes])

: "${CFLAGS=-O2 -g}"
: "${CXXFLAGS=-O1}"
AC_PROG_CC
AC_PROG_CXX
AC_USE_SYSTEM_EXTENSIONS
: "${AR_FLAGS=cr}"
LT_INIT([disable-static])
PKG_PROG_PKG_CONFIG

WARN_FLAGS="-Wall -Wextra -Wno-unused-parameter"
AC_ARG_ENABLE([werror],
    [AS_HELP_STRING([--enable-werror], [treat warnings as errors, for development])],
    [AS_IF([test "$enableval" = yes], [WARN_FLAGS="$WARN_FLAGS -Werror"])])
AC_SUBST([WARN_FLAGS])

AC_ARG_WITH([sanitizer],
    [AS_HELP_STRING([--with-sanitizer=LIST], [build with -fsanitize=LIST, such as address,undefined])],
    [], [with_sanitizer=no])
AS_IF([test "$with_sanitizer" != no],
    [SANITIZER_FLAGS="-fsanitize=$with_sanitizer -fno-sanitize-recover=all -fno-omit-frame-pointer"])
AC_SUBST([SANITIZER_FLAGS])

AS_IF([test "$prefix" = NONE], [prefix=$ac_default_prefix])
LANEWAY_SUMMARY([prefix], [$prefix])
LANEWAY_SUMMARY([compiler], [$CC $CFLAGS $SANITIZER_FLAGS])
LANEWAY_SUMMARY([transports], [self shm tcp])

AC_ARG_WITH([numa], [AS_HELP_STRING([--without-numa], [do not use libnuma])], [], [with_numa=check])
numa_note="no (--without-numa)"
AS_IF([test "$with_numa" != no], [
    numa_note="no (numa.h or libnuma is missing: install libnuma-dev)"
    AC_CHECK_HEADER([numa.h], [AC_CHECK_LIB([numa], [numa_available], [
        AC_DEFINE([HAVE_NUMA], [1], [libnuma is available])
        NUMA_LIBS=-lnuma
        numa_note=yes])])
    AS_IF([test "$with_numa" = yes && test -z "$NUMA_LIBS"], [AC_MSG_ERROR([libnuma: $numa_note])])
])
AC_SUBST([NUMA_LIBS])
LANEWAY_SUMMARY([libnuma], [$numa_note])

LANEWAY_OPENSSL
LANEWAY_VERBS
LANEWAY_GPU

AC_ARG_WITH([gtest], [AS_HELP_STRING([--without-gtest], [do not build the GoogleTest programs])])
gtest_note="no (--without-gtest)"
AS_IF([test "$with_gtest" != no], [
    PKG_CHECK_MODULES([GTEST], [gtest], [gtest_note=yes],
        [gtest_note="no (GoogleTest is missing: install libgtest-dev)"])
])
AM_CONDITIONAL([HAVE_GTEST], [test "$gtest_note" = yes])
LANEWAY_SUMMARY([tests], [$gtest_note])

AC_REQUIRE_AUX_FILE([tap-driver.sh])
AC_CONFIG_FILES([Makefile test/Makefile ucx.pc])
AC_OUTPUT

AS_ECHO(["
Laneway $PACKAGE_VERSION will be built with:$laneway_summary
"])

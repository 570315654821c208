# The GPU modules need only their vendors' headers: the libraries are loaded at run time.

# LANEWAY_GPU_MODULE(NAME, VARIABLE, HEADER, NEWEST_DECLARATION, USUAL_PREFIXES, REMEDY)
AC_DEFUN([LANEWAY_GPU_MODULE], [
AC_ARG_WITH([$1],
    [AS_HELP_STRING([--with-$1@<:@=DIR@:>@], [build the $1 memory domain (default: if found)])],
    [], [with_$1=check])
AS_CASE([$with_$1],
    [no], [gpu_prefixes= gpu_note="no (--without-$1)"],
    [yes|check], [gpu_prefixes="system $5" gpu_note="no ($3 is missing or too old: $6)"],
    [gpu_prefixes=$with_$1 gpu_note="no (no usable $3 under $with_$1: $6)"])

AC_MSG_CHECKING([for $3])
gpu_saved_flags=$CPPFLAGS
gpu_found=no
for gpu_prefix in $gpu_prefixes; do
    for gpu_folder in "$gpu_prefix/include" "$gpu_prefix"/targets/*/include; do
        AS_IF([test "$gpu_prefix" = system || test "$gpu_folder" = /usr/include], [gpu_flags=],
            [test -f "$gpu_folder/$3"], [gpu_flags="-isystem $(cd "$gpu_folder" && pwd)"],
            [continue])
        CPPFLAGS="$gpu_saved_flags $gpu_flags"
        AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include <$3>]], [[(void)$4;]])], [gpu_found=yes])
        test $gpu_found = no || break 2
    done
done
CPPFLAGS=$gpu_saved_flags
AC_MSG_RESULT([$gpu_found])

AS_IF([test $gpu_found = yes], [
    $2_CPPFLAGS=$gpu_flags
    $2_FOLDER=${gpu_flags@%:@-isystem }
    gpu_note="yes${gpu_flags:+ ($$2_FOLDER)}"
    AC_DEFINE([HAVE_$2], [1], [The $1 memory domain is built])
], [test "$with_$1" != no && test "$with_$1" != check], [AC_MSG_ERROR([$1: $gpu_note])])
AC_SUBST([$2_CPPFLAGS])
AM_CONDITIONAL([HAVE_$2], [test $gpu_found = yes])
LANEWAY_SUMMARY([$1], [$gpu_note])
])

AC_DEFUN([LANEWAY_GPU], [
LANEWAY_GPU_MODULE([cuda], [CUDA], [cuda.h], [cuCtxSetFlags],
    [$CUDA_HOME $CUDA_PATH /usr/local/cuda /opt/cuda],
    [install the CUDA toolkit 12.1 or later and give --with-cuda=DIR])
LANEWAY_GPU_MODULE([rocm], [ROCM], [hsa/hsa_ext_amd.h], [hsa_amd_register_deallocation_callback],
    [$ROCM_PATH /opt/rocm], [install libhsa-runtime-dev or give --with-rocm=DIR])
LANEWAY_GPU_MODULE([ze], [ZE], [level_zero/ze_api.h], [zeDevicePciGetPropertiesExt], [],
    [install libze-dev or give --with-ze=DIR])

# Only an example links the CUDA runtime, statically, so that it can be carried elsewhere.
AC_MSG_CHECKING([for the static CUDA runtime])
gpu_saved_libs=$LIBS
for gpu_folder in ${CUDA_FOLDER:+"$CUDA_FOLDER/../lib64" "$CUDA_FOLDER/../lib"} ""; do
    CPPFLAGS="$gpu_saved_flags $CUDA_CPPFLAGS"
    gpu_libs="${gpu_folder:+-L$gpu_folder }-lcudart_static -ldl -lrt"
    LIBS="$gpu_libs -pthread"
    AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <cuda_runtime_api.h>]], [[return cudaFree(0);]])],
        [CUDART_LIBS=$gpu_libs])
    test -z "$CUDART_LIBS" || break
done
CPPFLAGS=$gpu_saved_flags
LIBS=$gpu_saved_libs
AC_MSG_RESULT([${CUDART_LIBS:-no}])
AC_SUBST([CUDART_LIBS])
AM_CONDITIONAL([HAVE_CUDART], [test -n "$CUDART_LIBS"])
])

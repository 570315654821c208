# Strict stand-ins for the GPU vendors' libraries. They are never installed; -rpath only makes
# libtool build them shared. The old ones lack the functions that later releases added.
DOUBLE_LDFLAGS = $(AM_LDFLAGS) -rpath /nowhere -version-info 1:0:0 -Wl,-z,nodelete -Wl,-Bsymbolic
DOUBLE_EXPORTS = -Wl,--version-script=$(top_srcdir)/test/doubles
GPU_DOUBLES =

check_LTLIBRARIES += libdouble.la $(GPU_DOUBLES)
libdouble_la_SOURCES = \
    test/doubles/common/control.c \
    test/doubles/common/copies.c \
    test/doubles/common/memory.c

if HAVE_CUDA
check_LTLIBRARIES += libdouble_cuda.la
libdouble_cuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
libdouble_cuda_la_LIBADD = libdouble.la
libdouble_cuda_la_SOURCES = \
    test/doubles/cuda/context.c \
    test/doubles/cuda/gdrcopy.c \
    test/doubles/cuda/memory.c \
    test/doubles/cuda/obsolete.c \
    test/doubles/cuda/pools.c \
    test/doubles/cuda/sharing.c \
    test/doubles/cuda/stream.c

GPU_DOUBLES += test/doubles/cuda/libcuda.la
test_doubles_cuda_libcuda_la_SOURCES =
test_doubles_cuda_libcuda_la_LIBADD = libdouble_cuda.la
test_doubles_cuda_libcuda_la_LDFLAGS = \
    $(DOUBLE_LDFLAGS) $(DOUBLE_EXPORTS)/cuda/current.map

GPU_DOUBLES += test/doubles/gdrcopy/libgdrapi.la
test_doubles_gdrcopy_libgdrapi_la_SOURCES = test/doubles/cuda/gdrcopy_front.c
test_doubles_gdrcopy_libgdrapi_la_LIBADD = test/doubles/cuda/libcuda.la
test_doubles_gdrcopy_libgdrapi_la_LDFLAGS = \
    $(AM_LDFLAGS) -rpath /nowhere -version-info 2:0:0

GPU_DOUBLES += test/doubles/cuda-12/libcuda.la
test_doubles_cuda_12_libcuda_la_SOURCES =
test_doubles_cuda_12_libcuda_la_LIBADD = libdouble_cuda.la
test_doubles_cuda_12_libcuda_la_LDFLAGS = \
    $(DOUBLE_LDFLAGS) $(DOUBLE_EXPORTS)/cuda/12.map

GPU_DOUBLES += test/doubles/cuda-old/libcuda.la
test_doubles_cuda_old_libcuda_la_SOURCES =
test_doubles_cuda_old_libcuda_la_LIBADD = libdouble_cuda.la
test_doubles_cuda_old_libcuda_la_LDFLAGS = \
    $(DOUBLE_LDFLAGS) $(DOUBLE_EXPORTS)/cuda/old.map
endif

if HAVE_ROCM
check_LTLIBRARIES += libdouble_rocm.la
libdouble_rocm_la_CPPFLAGS = $(AM_CPPFLAGS) $(ROCM_CPPFLAGS)
libdouble_rocm_la_LIBADD = libdouble.la
libdouble_rocm_la_SOURCES = \
    test/doubles/rocm/memory.c \
    test/doubles/rocm/runtime.c \
    test/doubles/rocm/virtual.c

GPU_DOUBLES += test/doubles/rocm/libhsa-runtime64.la
test_doubles_rocm_libhsa_runtime64_la_SOURCES =
test_doubles_rocm_libhsa_runtime64_la_LIBADD = libdouble_rocm.la
test_doubles_rocm_libhsa_runtime64_la_LDFLAGS = \
    $(DOUBLE_LDFLAGS) $(DOUBLE_EXPORTS)/rocm/current.map

GPU_DOUBLES += test/doubles/rocm-old/libhsa-runtime64.la
test_doubles_rocm_old_libhsa_runtime64_la_SOURCES =
test_doubles_rocm_old_libhsa_runtime64_la_LIBADD = libdouble_rocm.la
test_doubles_rocm_old_libhsa_runtime64_la_LDFLAGS = \
    $(DOUBLE_LDFLAGS) $(DOUBLE_EXPORTS)/rocm/old.map
endif

if HAVE_ZE
check_LTLIBRARIES += libdouble_ze.la
libdouble_ze_la_CPPFLAGS = $(AM_CPPFLAGS) $(ZE_CPPFLAGS)
libdouble_ze_la_LIBADD = libdouble.la
libdouble_ze_la_SOURCES = \
    test/doubles/ze/commands.c \
    test/doubles/ze/driver.c \
    test/doubles/ze/empty_tables.c \
    test/doubles/ze/memory.c

GPU_DOUBLES += test/doubles/ze/libze_double.la
test_doubles_ze_libze_double_la_SOURCES =
test_doubles_ze_libze_double_la_LIBADD = libdouble_ze.la
test_doubles_ze_libze_double_la_LDFLAGS = \
    $(DOUBLE_LDFLAGS) $(DOUBLE_EXPORTS)/ze/current.map
endif

.PHONY: gpu-doubles
gpu-doubles: $(GPU_DOUBLES)

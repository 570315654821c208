# The layer above the memory domains, which is part of libuct, and the domains' own modules.
PUBLIC_HEADERS_LIST += src/uct/api/memory_domain.h

noinst_LTLIBRARIES += libuct_device.la
libuct_device_la_SOURCES = \
    src/uct/device/cpu_copy.c \
    src/uct/device/domain.c \
    src/uct/device/exporter.c \
    src/uct/device/import_cache.c \
    src/uct/device/importer.c \
    src/uct/device/mirror.c \
    src/uct/device/module.c \
    src/uct/device/queue.c \
    src/uct/device/share.c \
    src/uct/device/share_wire.c

DOMAIN_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden
DOMAIN_LIBS = libuct.la

if HAVE_CUDA
module_LTLIBRARIES += liblaneway_md_cuda.la
liblaneway_md_cuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
liblaneway_md_cuda_la_CFLAGS = $(DOMAIN_CFLAGS)
liblaneway_md_cuda_la_LDFLAGS = $(MODULE_LDFLAGS)
liblaneway_md_cuda_la_LIBADD = $(DOMAIN_LIBS)
liblaneway_md_cuda_la_SOURCES = \
    src/uct/cuda/cuda_context.c \
    src/uct/cuda/cuda_copy.c \
    src/uct/cuda/cuda_cpu.c \
    src/uct/cuda/cuda_driver.c \
    src/uct/cuda/cuda_ipc.c \
    src/uct/cuda/cuda_md.c
endif

if HAVE_ROCM
module_LTLIBRARIES += liblaneway_md_rocm.la
liblaneway_md_rocm_la_CPPFLAGS = $(AM_CPPFLAGS) $(ROCM_CPPFLAGS)
liblaneway_md_rocm_la_CFLAGS = $(DOMAIN_CFLAGS)
liblaneway_md_rocm_la_LDFLAGS = $(MODULE_LDFLAGS)
liblaneway_md_rocm_la_LIBADD = $(DOMAIN_LIBS)
liblaneway_md_rocm_la_SOURCES = \
    src/uct/rocm/rocm_copy.c \
    src/uct/rocm/rocm_ipc.c \
    src/uct/rocm/rocm_md.c \
    src/uct/rocm/rocm_runtime.c \
    src/uct/rocm/rocm_virtual.c
endif

if HAVE_ZE
module_LTLIBRARIES += liblaneway_md_ze.la
liblaneway_md_ze_la_CPPFLAGS = $(AM_CPPFLAGS) $(ZE_CPPFLAGS)
liblaneway_md_ze_la_CFLAGS = $(DOMAIN_CFLAGS)
liblaneway_md_ze_la_LDFLAGS = $(MODULE_LDFLAGS)
liblaneway_md_ze_la_LIBADD = $(DOMAIN_LIBS)
liblaneway_md_ze_la_SOURCES = \
    src/uct/ze/ze_copy.c \
    src/uct/ze/ze_ipc.c \
    src/uct/ze/ze_loader.c \
    src/uct/ze/ze_md.c
endif

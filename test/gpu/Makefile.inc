GPU_CPPFLAGS = $(CUDA_CPPFLAGS) $(ROCM_CPPFLAGS) $(ZE_CPPFLAGS)

check_LTLIBRARIES += libgpu_app.la
libgpu_app_la_CPPFLAGS = $(AM_CPPFLAGS) $(GPU_CPPFLAGS)
libgpu_app_la_LIBADD = -ldl
libgpu_app_la_SOURCES = test/gpu/app/app.c
if HAVE_CUDA
libgpu_app_la_SOURCES += test/gpu/app/cuda.c
endif
if HAVE_ROCM
libgpu_app_la_SOURCES += test/gpu/app/rocm.c
endif
if HAVE_ZE
libgpu_app_la_SOURCES += test/gpu/app/ze.c
endif

#include "app.h"
#include "config.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const gpu_app_t *const gpu_apps[] = {
#ifdef HAVE_CUDA
    &gpu_app_cuda,
#endif
#ifdef HAVE_ROCM
    &gpu_app_rocm,
#endif
#ifdef HAVE_ZE
    &gpu_app_ze,
#endif
    NULL};

const gpu_app_t *gpu_app_find(const char *name)
{
    const gpu_app_t *const *app = gpu_apps;

    while (*app != NULL && strcmp((*app)->name, name) != 0)
        app++;
    return *app;
}

bool gpu_app_load(const char *library)
{
    return dlopen(library, RTLD_NOW) != NULL;
}

void *gpu_app_symbol(const char *library, const char *name)
{
    void *handle = dlopen(library, RTLD_NOW);
    void *symbol = handle == NULL ? NULL : dlsym(handle, name);

    if (symbol == NULL) {
        fprintf(stderr, "%s\n", dlerror());
        abort();
    }
    return symbol;
}

void gpu_app_check(int result, const char *call)
{
    if (result != 0) {
        fprintf(stderr, "%s gave %d (0x%x)\n", call, result, (unsigned)result);
        abort();
    }
}

/* The real library still exports these with their first ABI, for a careless dlsym to find. */
#include "../common/double.h"

static void obsolete(void)
{
    double_require(false, "a function was called by its obsolete name, without _v2");
}

void cuMemAlloc(void) __attribute__((alias("obsolete")));
void cuMemFree(void) __attribute__((alias("obsolete")));
void cuMemGetAddressRange(void) __attribute__((alias("obsolete")));
void cuMemAllocHost(void) __attribute__((alias("obsolete")));
void cuMemHostRegister(void) __attribute__((alias("obsolete")));
void cuMemcpyHtoD(void) __attribute__((alias("obsolete")));
void cuMemcpyDtoH(void) __attribute__((alias("obsolete")));
void cuMemcpyDtoD(void) __attribute__((alias("obsolete")));
void cuCtxPushCurrent(void) __attribute__((alias("obsolete")));
void cuCtxPopCurrent(void) __attribute__((alias("obsolete")));
void cuCtxCreate(void) __attribute__((alias("obsolete")));
void cuCtxDestroy(void) __attribute__((alias("obsolete")));
void cuDevicePrimaryCtxRelease(void) __attribute__((alias("obsolete")));
void cuDevicePrimaryCtxReset(void) __attribute__((alias("obsolete")));
void cuStreamDestroy(void) __attribute__((alias("obsolete")));
void cuEventDestroy(void) __attribute__((alias("obsolete")));
void cuIpcOpenMemHandle(void) __attribute__((alias("obsolete")));

/* GDRCopy's library, which has to share the CUDA double's memory and so is linked into that. */
#include "cuda_double.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define GPU_PAGE_SIZE ((size_t)64 << 10)

typedef struct {
    unsigned long handle;
} gdr_mh_t;

typedef struct {
    uintptr_t address;
    size_t size;
    char *mapped;
} pin_t;

void *gdr_open(void);
int gdr_close(void *gdr);
int gdr_pin_buffer(void *gdr, unsigned long address, size_t size, uint64_t token, uint32_t space,
                   gdr_mh_t *handle);
int gdr_unpin_buffer(void *gdr, gdr_mh_t handle);
int gdr_map(void *gdr, gdr_mh_t handle, void **mapped, size_t size);
int gdr_unmap(void *gdr, gdr_mh_t handle, void *mapped, size_t size);
int gdr_copy_to_mapping(gdr_mh_t handle, void *to, const void *from, size_t size);
int gdr_copy_from_mapping(gdr_mh_t handle, void *to, const void *from, size_t size);

static const char sessions[] = "live.gdr_sessions";
static const char pins[] = "live.gdr_pins";

static pin_t *pin_of(gdr_mh_t handle)
{
    double_require(double_object_is((void *)handle.handle, pins), "a released pin was used");
    return (pin_t *)handle.handle;
}

static const double_region_t *device_memory_in(const pin_t *pin)
{
    const double_region_t *region = double_regions();

    while (region != NULL &&
           !(region->block != NULL && !(region->flags & FROM_POOL) &&
             region->base < pin->address + pin->size && pin->address < region->base + region->size))
        region = region->next;
    return region;
}

void *gdr_open(void)
{
    DOUBLE_CALL;
    return must_fail ? NULL : double_object_create(sessions, 1);
}

int gdr_close(void *gdr)
{
    DOUBLE_CALL;
    double_object_destroy(gdr);
    return 0;
}

int gdr_pin_buffer(void *gdr, unsigned long address, size_t size, uint64_t token, uint32_t space,
                   gdr_mh_t *handle)
{
    DOUBLE_CALL;
    const pin_t wanted = {address, size, NULL};
    double_require(double_object_is(gdr, sessions), "GDRCopy is not open");
    if (must_fail || device_memory_in(&wanted) == NULL)
        return EINVAL;

    pin_t *pin = double_object_create(pins, sizeof(*pin));
    *pin = wanted;
    handle->handle = (uintptr_t)pin;
    return 0;
}

int gdr_unpin_buffer(void *gdr, gdr_mh_t handle)
{
    DOUBLE_CALL;
    double_require(pin_of(handle)->mapped == NULL, "a pin was released before its mapping");
    double_object_destroy(pin_of(handle));
    return 0;
}

/* A mapping goes on showing the memory that it was made for, after that is freed. */
int gdr_map(void *gdr, gdr_mh_t handle, void **mapped, size_t size)
{
    DOUBLE_CALL;
    pin_t *pin = pin_of(handle);
    const double_region_t *region = device_memory_in(pin);
    if (must_fail || region == NULL || size != pin->size || (pin->address | size) % GPU_PAGE_SIZE)
        return EINVAL;
    *mapped = pin->mapped =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, region->block->descriptor,
             (off_t)(pin->address - (region->base - region->offset)));
    double_require(pin->mapped != MAP_FAILED, "cannot map a block");
    return 0;
}

int gdr_unmap(void *gdr, gdr_mh_t handle, void *mapped, size_t size)
{
    DOUBLE_CALL;
    pin_t *pin = pin_of(handle);
    double_require(mapped == pin->mapped && size == pin->size, "%p is not a whole mapping", mapped);
    pin->mapped = NULL;
    return munmap(mapped, size);
}

static int copy(const pin_t *pin, const char *mapped, void *to, const void *from, size_t size)
{
    double_require(mapped >= pin->mapped && mapped + size <= pin->mapped + pin->size,
                   "a copy lies outside its mapping");
    memcpy(to, from, size);
    return 0;
}

int gdr_copy_to_mapping(gdr_mh_t handle, void *to, const void *from, size_t size)
{
    DOUBLE_CALL;
    return copy(pin_of(handle), to, to, from, size);
}

int gdr_copy_from_mapping(gdr_mh_t handle, void *to, const void *from, size_t size)
{
    DOUBLE_CALL;
    return copy(pin_of(handle), from, to, from, size);
}

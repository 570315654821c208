/* Mapping device memory for the CPU: by GDRCopy's library if it is installed, or as a dma-buf. */
#include "cuda_md.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GPU_PAGE_SIZE ((uintptr_t)64 << 10)

/* From CUDA 13.3 on. */
#define ATTRIBUTE_DMA_BUF_MMAP ((CUdevice_attribute)152)

/* What uct_md_cpu_mapping_t.own holds. */
enum {
    START,
    LENGTH,
    PIN /* GDRCopy's handle, or 0 for a dma-buf */
};

typedef struct {
    unsigned long handle;
} pin_t;

/* libgdrapi.so.2, as X(result, function, parameters...). Few build machines have its header. */
#define GDRCOPY_FUNCTIONS(X)                                                                \
    X(void *, gdr_open, void)                                                               \
    X(int, gdr_close, void *gdr)                                                            \
    X(int, gdr_pin_buffer, void *gdr, unsigned long address, size_t length, uint64_t token, \
      uint32_t space, pin_t *pin)                                                           \
    X(int, gdr_unpin_buffer, void *gdr, pin_t pin)                                          \
    X(int, gdr_map, void *gdr, pin_t pin, void **start, size_t length)                      \
    X(int, gdr_unmap, void *gdr, pin_t pin, void *start, size_t length)                     \
    X(int, gdr_copy_to_mapping, pin_t pin, void *to, const void *from, size_t length)       \
    X(int, gdr_copy_from_mapping, pin_t pin, void *to, const void *from, size_t length)

#define MEMBER(result, function, ...) result (*function)(__VA_ARGS__);
#define SYMBOL(result, function, ...) UCT_MD_SYMBOL(library, function, false),

static struct {
    GDRCOPY_FUNCTIONS(MEMBER)
} library;

static pthread_mutex_t lock;
static atomic_bool has_looked;
static void *gdr; /* NULL without the library, or without its kernel module */

void uct_cuda_forget_gdrcopy(void)
{
    pthread_mutex_init(&lock, NULL);
    has_looked = false;
    gdr = NULL;
}

void uct_cuda_close_gdrcopy(void)
{
    if (gdr != NULL)
        library.gdr_close(gdr);
}

static bool has_gdrcopy(void)
{
    static const uct_md_symbol_t symbols[] = {GDRCOPY_FUNCTIONS(SYMBOL)};

    if (!has_looked) {
        pthread_mutex_lock(&lock);
        if (!has_looked && uct_md_load_library("libgdrapi.so.2", symbols,
                                               sizeof(symbols) / sizeof(symbols[0])) == UCS_OK)
            gdr = library.gdr_open();
        has_looked = true;
        pthread_mutex_unlock(&lock);
    }
    return gdr != NULL;
}

bool uct_cuda_maps_dmabufs(CUdevice device)
{
    int is_supported = 0;

    return uct_cuda.cuDeviceGetAttribute(&is_supported, ATTRIBUTE_DMA_BUF_MMAP, device) ==
               CUDA_SUCCESS &&
           is_supported;
}

/*
 * Freeing memory ends GDRCopy's hold on it, but not a dma-buf's. Memory without an owner would cost
 * several queries for each message, unless it has a handle.
 */
bool uct_cuda_may_map_for_cpu(const uct_md_memory_t *memory, bool is_registered)
{
    if (is_registered)
        return uct_cuda_context(memory->context)->maps_dmabufs || has_gdrcopy();
    return memory->type == UCS_MEMORY_TYPE_CUDA && memory->own[UCT_CUDA_CONTEXT] != 0 &&
           has_gdrcopy();
}

static ucs_status_t map_by_gdrcopy(uintptr_t address, size_t length, uct_md_cpu_mapping_t *mapping)
{
    uintptr_t first = address & -GPU_PAGE_SIZE;
    size_t whole = ((address + length + GPU_PAGE_SIZE - 1) & -GPU_PAGE_SIZE) - first;
    void *start;
    pin_t pin;

    int error = library.gdr_pin_buffer(gdr, first, whole, 0, 0, &pin);
    if (error != 0)
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "gdr_pin_buffer gave error %d", error);
    if ((error = library.gdr_map(gdr, pin, &start, whole)) != 0) {
        library.gdr_unpin_buffer(gdr, pin);
        return uct_md_fail(UCS_ERR_UNSUPPORTED, "gdr_map gave error %d", error);
    }
    *mapping = (uct_md_cpu_mapping_t){(char *)start + (address - first),
                                      {(uintptr_t)start, whole, pin.handle}};
    return UCS_OK;
}

static ucs_status_t map_dmabuf(const uct_md_memory_t *memory, void *address, size_t length,
                               uct_md_cpu_mapping_t *mapping)
{
    uint64_t offset;
    int descriptor;
    ucs_status_t status = uct_cuda_export_dmabuf(memory, address, length, &descriptor, &offset);
    if (status != UCS_OK)
        return status;

    char *start = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED)
        status = uct_md_fail(UCS_ERR_UNSUPPORTED, "cannot map a dma-buf: %s", strerror(errno));
    else
        *mapping = (uct_md_cpu_mapping_t){start + offset, {(uintptr_t)start, offset + length, 0}};
    close(descriptor);
    return status;
}

ucs_status_t uct_cuda_map_for_cpu(const uct_md_memory_t *memory, void *address, size_t length,
                                  bool is_registered, uct_md_cpu_mapping_t *mapping)
{
    ucs_status_t status =
        has_gdrcopy() ? map_by_gdrcopy((uintptr_t)address, length, mapping) : UCS_ERR_UNSUPPORTED;

    return status != UCS_OK && is_registered && uct_cuda_context(memory->context)->maps_dmabufs
               ? map_dmabuf(memory, address, length, mapping)
               : status;
}

void uct_cuda_unmap_for_cpu(const uct_md_cpu_mapping_t *mapping)
{
    const pin_t pin = {mapping->own[PIN]};

    if (pin.handle == 0) {
        munmap((void *)mapping->own[START], mapping->own[LENGTH]);
        return;
    }
    library.gdr_unmap(gdr, pin, (void *)mapping->own[START], mapping->own[LENGTH]);
    library.gdr_unpin_buffer(gdr, pin);
}

bool uct_cuda_copy_by_cpu(const uct_md_cpu_mapping_t *mapping, uct_md_direction_t direction,
                          void *to, const void *from, size_t length)
{
    const pin_t pin = {mapping->own[PIN]};

    return pin.handle != 0 &&
           (direction == UCT_MD_TO_HOST ? library.gdr_copy_from_mapping
                                        : library.gdr_copy_to_mapping)(pin, to, from, length) == 0;
}

/*
 * The smallest memory domain, built outside the tree. Its "device" is a range of addresses that
 * fault, whose bytes lie in an array. It leaves everything that it can to the defaults.
 */
#include <uct/api/memory_domain.h>

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICE_SIZE ((size_t)64 << 20)

static char *addresses;
static char bytes[DEVICE_SIZE];
static atomic_size_t used;

static ucs_status_t toy_open(void)
{
    addresses = mmap(NULL, DEVICE_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return addresses != MAP_FAILED ? UCS_OK : uct_md_fail(UCS_ERR_NO_MEMORY, "no address space");
}

static void toy_close(void)
{
    munmap(addresses, DEVICE_SIZE);
    used = 0;
}

static bool toy_detect(const void *address, uct_md_memory_t *memory)
{
    memory->type = UCS_MEMORY_TYPE_GAUDI;
    return (uintptr_t)address - (uintptr_t)addresses < DEVICE_SIZE;
}

static ucs_status_t toy_allocate(ucs_memory_type_t type, size_t length, void **address,
                                 void **cookie)
{
    size_t offset = length <= DEVICE_SIZE ? atomic_fetch_add(&used, length) : DEVICE_SIZE;
    if (offset + length > DEVICE_SIZE || offset == DEVICE_SIZE)
        return uct_md_fail(UCS_ERR_NO_MEMORY, "the toy has only 64 MiB; allocate less");
    *address = addresses + offset;
    return UCS_OK;
}

static ucs_status_t toy_copy(void *queue, uct_md_direction_t direction, void *to, const void *from,
                             size_t length, void **ticket)
{
    if (direction != UCT_MD_TO_HOST)
        to = bytes + ((char *)to - addresses);
    if (direction != UCT_MD_TO_DEVICE)
        from = bytes + ((const char *)from - addresses);
    memcpy(to, from, length);
    return UCS_OK;
}

const uct_memory_domain_t uct_memory_domain = {
    .version = UCT_MD_VERSION,
    .size = sizeof(uct_memory_domain_t),
    .name = "toy",
    .memory_types = UCS_BIT(UCS_MEMORY_TYPE_GAUDI),
    .open = toy_open,
    .close = toy_close,
    .detect = toy_detect,
    .allocate = toy_allocate,
    .copy = toy_copy,
};

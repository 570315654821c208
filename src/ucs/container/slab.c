#include <ucs/container/slab.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/system.h>

#include <stdlib.h>
#include <sys/mman.h>

#define SLAB_SIZE UCS_MIB

/* Each doubling from here has eight classes, so at most an eighth of a block is wasted. */
#define LEAST_SHIFT 8

typedef struct {
    ucs_list_t link;
    union block *first_free;
    char *fresh; /* never handed out, and so not yet touched */
    char *end;
    size_t size_class; /* one past the last, for a slab of one large block */
    size_t used;
} slab_t;

/* Precedes what the caller gets. */
typedef union block {
    slab_t *slab;
    union block *next_free;
} block_t;

/* Rounds *size up to its class. */
static size_t classify(size_t *size)
{
    size_t below = ucs_size_max(*size - 1, UCS_BIT(LEAST_SHIFT));
    unsigned shift = ucs_log2(below);
    size_t eighths = below >> (shift - 3);
    size_t size_class = (size_t)(shift - LEAST_SHIFT) * 8 + eighths - 8;

    if (size_class >= UCS_SLAB_CLASSES)
        return UCS_SLAB_CLASSES;
    *size = (eighths + 1) << (shift - 3);
    return size_class;
}

static bool is_full(const slab_t *slab)
{
    return slab->first_free == NULL && slab->fresh == slab->end;
}

static slab_t *create_slab(size_t size_class, size_t block_size)
{
    size_t room = size_class < UCS_SLAB_CLASSES ? SLAB_SIZE - SLAB_SIZE % block_size : block_size;
    slab_t *slab = malloc(sizeof(*slab) + room);

    if (slab == NULL)
        return NULL;
    *slab = (slab_t){
        .fresh = (char *)(slab + 1), .end = (char *)(slab + 1) + room, .size_class = size_class};
    ucs_list_init(&slab->link);
    return slab;
}

void *ucs_slabs_alloc(ucs_slabs_t *slabs, size_t size)
{
    size_t block_size = sizeof(block_t) + ucs_size_min(size, SIZE_MAX / 2);
    size_t size_class = classify(&block_size);
    ucs_list_t *list = size_class < UCS_SLAB_CLASSES ? &slabs->with_room[size_class] : NULL;

    if (list != NULL && list->next == NULL)
        ucs_list_init(list);

    slab_t *slab = list != NULL ? ucs_list_first(list, slab_t, link) : NULL;
    if (slab == NULL && (slab = create_slab(size_class, block_size)) == NULL)
        return NULL;

    block_t *block = slab->first_free;
    if (block != NULL) {
        slab->first_free = block->next_free;
    } else {
        block = (block_t *)slab->fresh;
        slab->fresh += block_size;
    }
    if (is_full(slab))
        ucs_list_detach(&slab->link);
    else if (slab->used == 0 && list != NULL)
        ucs_list_append(list, &slab->link);
    slab->used++;
    block->slab = slab;
    return block + 1;
}

void ucs_slabs_free(ucs_slabs_t *slabs, void *memory)
{
    block_t *block = (block_t *)memory - 1;
    slab_t *slab = block->slab;

    if (--slab->used > 0) {
        if (is_full(slab))
            ucs_list_append(&slabs->with_room[slab->size_class], &slab->link);
        block->next_free = slab->first_free;
        slab->first_free = block;
        return;
    }

    uintptr_t start = ucs_round_up((uintptr_t)(slab + 1), ucs_page_size());
    uintptr_t end = ucs_round_down((uintptr_t)slab->fresh, ucs_page_size());
    ucs_list_remove(&slab->link);
    if (end > start)
        madvise((void *)start, end - start, MADV_DONTNEED);
    free(slab);
}

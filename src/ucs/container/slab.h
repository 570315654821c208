/*
 * Blocks of many sizes, for one thread at a time, whose pages go back to the system when they are
 * freed. malloc would keep them, unless asked to trim the whole heap, which is the application's.
 */
#ifndef UCS_CONTAINER_SLAB_H
#define UCS_CONTAINER_SLAB_H

#include <ucs/container/list.h>

BEGIN_C_DECLS

#define UCS_SLAB_CLASSES 72

/* A zeroed struct is empty, and one whose blocks were all freed holds no memory. */
typedef struct {
    ucs_list_t with_room[UCS_SLAB_CLASSES]; /* the slabs of each size class that are not full */
} ucs_slabs_t;

/* NULL for want of memory. Blocks are aligned to 8 bytes. */
void *ucs_slabs_alloc(ucs_slabs_t *slabs, size_t size);
void ucs_slabs_free(ucs_slabs_t *slabs, void *block);

END_C_DECLS

#endif

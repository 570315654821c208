/* The calls by which a program tells the library about its own memory mappings. Laneway hooks no
 * allocator and keeps nothing that an unmapping could make stale, so it needs no such news: these
 * calls have no effect, never allocate or block, and are safe on any thread. */
#ifndef UCM_API_UCM_H
#define UCM_API_UCM_H

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stddef.h>

BEGIN_C_DECLS

typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,

    /* One system call each. */
    UCM_EVENT_MMAP = UCS_BIT(0),
    UCM_EVENT_MUNMAP = UCS_BIT(1),
    UCM_EVENT_MREMAP = UCS_BIT(2),
    UCM_EVENT_SHMAT = UCS_BIT(3),
    UCM_EVENT_SHMDT = UCS_BIT(4),
    UCM_EVENT_SBRK = UCS_BIT(5),
    UCM_EVENT_MADVISE = UCS_BIT(6),
    UCM_EVENT_BRK = UCS_BIT(7),

    /* Host memory came or went, by any call. */
    UCM_EVENT_VM_MAPPED = UCS_BIT(16),
    UCM_EVENT_VM_UNMAPPED = UCS_BIT(17),

    /* Device memory came or went. */
    UCM_EVENT_MEM_TYPE_ALLOC = UCS_BIT(20),
    UCM_EVENT_MEM_TYPE_FREE = UCS_BIT(21),

    UCM_EVENT_FLAG_NO_INSTALL = UCS_BIT(24),
    UCM_EVENT_FLAG_EXISTING_ALLOC = UCS_BIT(25)
} ucm_event_type_t;

/* The program starts, or stops, reporting these events itself. */
void ucm_set_external_event(int events);
void ucm_unset_external_event(int events);

/* Reports a range that is mapped, or about to be unmapped. */
void ucm_vm_mmap(void *address, size_t length);
void ucm_vm_munmap(void *address, size_t length);

/* Asks whether the library is safe against these events. The answer is always UCS_OK. */
ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);

END_C_DECLS

#endif

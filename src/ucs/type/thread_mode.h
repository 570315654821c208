/* How many threads may use an object. */
#ifndef UCS_TYPE_THREAD_MODE_H
#define UCS_TYPE_THREAD_MODE_H

#include <ucs/sys/compiler_def.h>

BEGIN_C_DECLS

typedef enum {
    UCS_THREAD_MODE_SINGLE,     /* only the thread that created it */
    UCS_THREAD_MODE_SERIALIZED, /* any thread, one at a time */
    UCS_THREAD_MODE_MULTI,      /* any threads at once */
    UCS_THREAD_MODE_LAST
} ucs_thread_mode_t;

/* Indexed by mode. */
extern const char *ucs_thread_mode_names[];

END_C_DECLS

#endif

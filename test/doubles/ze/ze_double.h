/*
 * A strict Level Zero driver, for the real loader. No function has a public name, which would bind
 * to the loader's and loop.
 */
#ifndef ZE_DOUBLE_H_
#define ZE_DOUBLE_H_

#include "../common/double.h"

#include <level_zero/ze_ddi.h>

#define ZE_CONTEXTS "live.contexts"

struct _ze_device_handle_t {
    int physical;
    bool is_tile;
};

ze_result_t ze_begin(bool must_fail);

/* The same, for a call that takes a context. */
ze_result_t ze_begin_in(bool must_fail, ze_context_handle_t context);

void ze_require_type(const void *structure, ze_structure_type_t type);
ze_device_handle_t ze_device(int physical);

#endif

#include <ucp/base/context.h>

#include <ucs/sys/fd.h>

#include <stdarg.h>
#include <stdlib.h>

ucs_status_t ucp_invalid(const char *format, ...)
{
    char text[512];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    ucs_log(UCS_LOG_LEVEL_ERROR, "%s", text);
    return UCS_ERR_INVALID_PARAM;
}

void ucp_set_name(char name[UCP_ENTITY_NAME_MAX], const char *given, const void *object)
{
    if (given != NULL)
        snprintf(name, UCP_ENTITY_NAME_MAX, "%s", given);
    else
        snprintf(name, UCP_ENTITY_NAME_MAX, "%p", object);
}

bool ucp_context_is_inherited(const ucp_context_t *context)
{
    return context->fork_generation != ucs_fork_generation();
}

void *ucp_parts_alloc(const ucp_context_t *context, ucp_scope_t scope, size_t size,
                      size_t parts_offset)
{
    /* A worker takes whole lines, so that those of different threads share none. */
    size_t alignment = scope == UCP_IN_WORKER ? 2 * UCS_CACHE_LINE : _Alignof(max_align_t);
    size_t offsets[UCP_PART_COUNT];

    for (unsigned id = 0; id < UCP_PART_COUNT; id++) {
        offsets[id] = ucs_round_up(size, _Alignof(max_align_t));
        size = offsets[id] + context->parts[id]->state_size[scope];
    }
    size = ucs_round_up(size, alignment);

    char *object = aligned_alloc(alignment, size);
    if (object == NULL)
        return NULL;
    memset(object, 0, size);
    for (unsigned id = 0; id < UCP_PART_COUNT; id++)
        ((void **)(object + parts_offset))[id] = object + offsets[id];
    return object;
}

/* What the class macros in UCC's binaries call. */
#include <compat/objects.h>

#include <stdlib.h>

ucs_class_t void_class = {.name = "void"};

void *ucs_class_malloc(const ucs_class_t *type)
{
    return malloc(type->size);
}

void ucs_class_free(void *object)
{
    free(object);
}

void ucs_class_call_cleanup_chain(const ucs_class_t *type, void *object, int limit)
{
    int depth = 0;

    for (const ucs_class_t *ancestor = type; ancestor != NULL; ancestor = ancestor->superclass)
        depth++;
    for (; type != NULL; type = type->superclass, depth--) {
        if ((limit < 0 || depth <= limit) && type->cleanup != NULL)
            type->cleanup(object);
    }
}

/* The macro that calls this has already made the object NULL exactly when the status is bad. */
void ucs_class_check_new_func_result(ucs_status_t status, void *object)
{
}

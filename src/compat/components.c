/* How a program discovers UCX's UCT interface, which Laneway does not offer. Finding no component,
 * it has no reason to call the rest. */
#include <compat/compat.h>

ucs_status_t uct_query_components(void ***components_p, unsigned *count_p)
{
    *components_p = NULL;
    *count_p = 0;
    return UCS_OK;
}

void uct_release_component_list(void **components)
{
}

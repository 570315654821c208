/* A table of ranges, on the C library's balanced tree. */
#include <compat/objects.h>

#include <search.h>

_Static_assert(sizeof(ucs_pgtable_t) == 48 && offsetof(ucs_pgtable_t, region_count) == 28,
               "UCC embeds it, and reads the count");

/* Ranges that overlap are equal. An end of 0 stands for the top of the address space. */
static int compare(const void *left, const void *right)
{
    const ucs_pgt_region_t *a = left, *b = right;

    return (a->start > b->end - 1) - (b->start > a->end - 1);
}

static ucs_pgt_region_t *find_any(const ucs_pgtable_t *table, unsigned long first,
                                  unsigned long last)
{
    ucs_pgt_region_t **found = tfind(&(ucs_pgt_region_t){first, last + 1}, &table->tree, compare);

    return found != NULL ? *found : NULL;
}

ucs_status_t ucs_pgtable_init(ucs_pgtable_t *table, void *allocate_hook, void *release_hook)
{
    *table = (ucs_pgtable_t){0};
    return UCS_OK;
}

void ucs_pgtable_cleanup(ucs_pgtable_t *table)
{
    ucs_pgtable_purge(table, NULL, NULL);
}

ucs_status_t ucs_pgtable_insert(ucs_pgtable_t *table, ucs_pgt_region_t *region)
{
    if (region->start >= region->end)
        return UCS_ERR_INVALID_PARAM;
    if (find_any(table, region->start, region->end - 1) != NULL)
        return UCS_ERR_ALREADY_EXISTS;
    if (tsearch(region, &table->tree, compare) == NULL)
        return UCS_ERR_NO_MEMORY;
    table->region_count++;
    return UCS_OK;
}

ucs_status_t ucs_pgtable_remove(ucs_pgtable_t *table, ucs_pgt_region_t *region)
{
    if (ucs_pgtable_lookup(table, region->start) != region)
        return UCS_ERR_NO_ELEM;
    tdelete(region, &table->tree, compare);
    table->region_count--;
    return UCS_OK;
}

ucs_pgt_region_t *ucs_pgtable_lookup(const ucs_pgtable_t *table, unsigned long address)
{
    return find_any(table, address, address);
}

void ucs_pgtable_search_range(const ucs_pgtable_t *table, unsigned long first, unsigned long last,
                              ucs_pgt_visit_t visit, void *arg)
{
    ucs_pgt_region_t *region = first <= last ? find_any(table, first, last) : NULL;

    if (region == NULL)
        return;

    unsigned long after = region->end;
    if (region->start > first)
        ucs_pgtable_search_range(table, first, region->start - 1, visit, arg);
    visit(table, region, arg);
    ucs_pgtable_search_range(table, after, last, visit, arg);
}

void ucs_pgtable_purge(ucs_pgtable_t *table, ucs_pgt_visit_t visit, void *arg)
{
    for (ucs_pgt_region_t *region; (region = find_any(table, 0, ~0ul)) != NULL;) {
        ucs_pgtable_remove(table, region);
        if (visit != NULL)
            visit(table, region, arg);
    }
}

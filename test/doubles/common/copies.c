/* Asynchronous copies, which land late and, where no order is promised, out of order. */
#include "double.h"

#include <stdlib.h>
#include <string.h>

#define FEWEST_POLLS 2
#define MORE_POLLS 6
#define REMEMBERED_FAILURES 4096

typedef struct copy {
    struct copy *next;
    uint64_t id;
    uintptr_t to;
    uintptr_t from;
    size_t length;
    const void *stream;
    unsigned polls_left;
    bool fails;
} copy_t;

static copy_t *pending; /* Oldest first */
static copy_t **pending_end = &pending;
static long in_flight;
static uint64_t last_id;
static uint64_t failures[REMEMBERED_FAILURES];

static void walk(uintptr_t to, uintptr_t from, size_t length, bool moves_bytes)
{
    while (length > 0) {
        size_t step = length;
        const char *source = double_translate(from, &step);
        char *target = double_translate(to, &step);
        if (moves_bytes)
            memmove(target, source, step);
        to += step;
        from += step;
        length -= step;
    }
}

void double_copy_now(uintptr_t to, uintptr_t from, size_t length)
{
    walk(to, from, length, true);
}

static bool is_on_device(uintptr_t address)
{
    const double_region_t *region = double_find(address);

    return region != NULL && region->kind != DOUBLE_PINNED && region->kind != DOUBLE_REGISTERED;
}

uint64_t double_copy_submit(uintptr_t to, uintptr_t from, size_t length, const void *stream)
{
    walk(to, from, length, false);

    copy_t *copy = calloc(1, sizeof(*copy));
    if (copy == NULL)
        abort();
    *copy = (copy_t){.id = ++last_id,
                     .to = to,
                     .from = from,
                     .length = length,
                     .stream = stream,
                     .polls_left = FEWEST_POLLS + double_random(MORE_POLLS),
                     .fails = double_fails("copy")};

    *pending_end = copy;
    pending_end = &copy->next;
    in_flight++;

    double_raise("copies.most_in_flight", in_flight);
    double_add("copies.pageable", double_find(to) == NULL || double_find(from) == NULL);
    double_add(!is_on_device(to)     ? "copies.to_host"
               : !is_on_device(from) ? "copies.to_device"
                                     : "copies.inside_device",
               1);
    return copy->id;
}

static bool is_next_in_stream(const copy_t *copy)
{
    for (const copy_t *earlier = pending; copy->stream != NULL && earlier != copy;
         earlier = earlier->next)
        if (earlier->stream == copy->stream)
            return false;
    return true;
}

static void let_time_pass(void)
{
    copy_t **link = &pending;

    while (*link != NULL) {
        copy_t *copy = *link;
        copy->polls_left -= copy->polls_left > 0;
        if (copy->polls_left > 0 || !is_next_in_stream(copy)) {
            link = &copy->next;
            continue;
        }

        if (copy->fails)
            failures[copy->id % REMEMBERED_FAILURES] = copy->id;
        else
            double_copy_now(copy->to, copy->from, copy->length);
        *link = copy->next;
        in_flight--;
        free(copy);
    }
    pending_end = link;
}

bool double_copy_is_pending(uint64_t id)
{
    const copy_t *copy = pending;

    while (copy != NULL && copy->id != id)
        copy = copy->next;
    return copy != NULL;
}

double_outcome_t double_copy_poll(uint64_t id)
{
    if (double_copy_is_pending(id)) {
        if (!double_mode("hold_copies"))
            let_time_pass();
        return DOUBLE_PENDING;
    }
    return id != 0 && failures[id % REMEMBERED_FAILURES] == id ? DOUBLE_FAILED : DOUBLE_DONE;
}

double_outcome_t double_copies_poll(uint64_t first, uint64_t last)
{
    for (const copy_t *copy = pending; copy != NULL && copy->id <= last; copy = copy->next)
        if (copy->id >= first)
            return double_copy_poll(copy->id);
    for (uint64_t id = first; id <= last; id++)
        if (id != 0 && failures[id % REMEMBERED_FAILURES] == id)
            return DOUBLE_FAILED;
    return DOUBLE_DONE;
}

void double_copy_wait(uint64_t id)
{
    while (double_copy_is_pending(id))
        let_time_pass();
}

void double_copy_wait_all(void)
{
    while (pending != NULL)
        let_time_pass();
}

static bool overlaps(const double_region_t *region, uintptr_t address, size_t length)
{
    return address < region->base + region->size && region->base < address + length;
}

void double_require_idle(const double_region_t *region)
{
    for (const copy_t *copy = pending; copy != NULL; copy = copy->next) {
        double_require(!overlaps(region, copy->to, copy->length) &&
                           !overlaps(region, copy->from, copy->length),
                       "memory at 0x%lx was released while a copy uses it",
                       (unsigned long)region->base);
    }
}

void double_forget_copies(void)
{
    while (pending != NULL) {
        copy_t *copy = pending;
        pending = copy->next;
        free(copy);
    }
    pending_end = &pending;
    in_flight = 0;
}

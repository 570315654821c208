/*
 * Moving one buffer's bytes off or onto devices, without waiting for them.
 *
 * A mover either reads its buffer in order, with several fragments fetched ahead, or has bytes
 * written and pulled into it. Once finished, it reports from uct_copier_progress, when the devices
 * have let go of the buffer. A copier and its movers belong to one thread at a time.
 */
#ifndef UCT_DEVICE_MOVER_H
#define UCT_DEVICE_MOVER_H

#include <ucs/container/pool.h>
#include <ucs/stats/counters.h>
#include <uct/device/import_cache.h>
#include <uct/device/queue.h>

BEGIN_C_DECLS

/* A contiguous piece of a buffer, never empty. Pieces may lie in different kinds of memory. */
typedef struct {
    char *address;
    size_t offset; /* in the buffer */
    size_t length;
    uct_memory_t memory;
} uct_span_t;

typedef struct {
    ucs_list_t queues;
    ucs_list_t active;   /* movers that have not reported */
    ucs_list_t finished; /* movers that are ready to */
    ucs_pool_t copies;
    unsigned running; /* copies */
    size_t fragment_size;
    size_t staging_size;
    size_t relay_size;
    ucs_counters_t *counters;
} uct_copier_t;

typedef struct uct_mover {
    ucs_list_t link;
    uct_copier_t *copier;
    const uct_span_t *spans;
    size_t span_count;
    size_t length;
    void (*report)(struct uct_mover *mover); /* set when it is finished */
    ucs_status_t status;                     /* the first failure, which is logged */
    unsigned copies;                         /* in flight */
    uct_stage_t *filling;                    /* a writer's stage that has not left yet */
    ucs_list_t fetched;                      /* a reader's stages, in order */
    unsigned fetched_count;
    size_t read_offset;
    size_t fetch_offset;
    uint64_t starved_since_ns;
} uct_mover_t;

/* Allocates nothing until a device is used. */
void uct_copier_init(uct_copier_t *copier, const ucs_settings_t *settings,
                     ucs_counters_t *counters);

/* Waits for the copies in flight. Every mover must have been finished; they report from here. */
void uct_copier_cleanup(uct_copier_t *copier);

/* Returns how many copies and movers ended. */
unsigned uct_copier_progress(uct_copier_t *copier);

/* Whether progress has work coming that no event will announce. */
static inline bool uct_copier_is_busy(const uct_copier_t *copier)
{
    return copier->running > 0 || !ucs_list_is_empty(&copier->finished);
}

/* Pins host memory for copies with the device of `memory`. A failure is recorded, not logged. */
ucs_status_t uct_copier_pin(uct_copier_t *copier, const uct_memory_t *memory, void *address,
                            size_t length, uct_pin_t *pin);

/* Uses the first `length` bytes of the spans, which stay in place until the mover reports. */
void uct_mover_start(uct_mover_t *mover, uct_copier_t *copier, const uct_span_t *spans,
                     size_t span_count, size_t length);

/* The span that holds an offset. */
const uct_span_t *uct_span_at(const uct_span_t *spans, size_t span_count, size_t offset);

/*
 * The next bytes to read, valid until the next call on this copier. Returns 0 while they are on
 * their way, at the end, and after a failure.
 */
size_t uct_mover_peek(uct_mover_t *mover, const void **data);
void uct_mover_consume(uct_mover_t *mover, size_t length);

/* Takes the bytes at once. It waits only if every staging buffer is on its way to the device. */
void uct_mover_write(uct_mover_t *mover, size_t offset, const void *data, size_t length);

/* Starts copying the range that a stage names, all on its device. It ends when `copies` is 0. */
void uct_mover_copy(uct_mover_t *mover, uct_stage_t *stage, uct_md_direction_t direction);

/* Copies inside the device, to one span. `import`, if given, is held meanwhile. */
void uct_mover_pull(uct_mover_t *mover, size_t offset, const void *from, size_t length,
                    uct_import_t *import);

/* Sends off what was written, and drops what was not read. */
void uct_mover_finish(uct_mover_t *mover, void (*report)(uct_mover_t *mover));

/* The same, but waits for the device and returns the status instead of reporting. */
ucs_status_t uct_mover_finish_now(uct_mover_t *mover);

/* Waits for the device and reads everything. */
ucs_status_t uct_mover_read_now(uct_mover_t *mover, void *to);

END_C_DECLS

#endif

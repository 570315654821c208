/*
 * A ring of cache lines with one writer and one reader.
 *
 * A record starts on a line, with a header that holds its position. The writer stores the header
 * last, with release order, and the reader polls it; so a short message costs one line and no
 * atomic read-modify-write. The reader writes nothing into the ring. It reports its position from
 * time to time, with release order, and the writer looks at that only when it is short of room.
 *
 * A writer that dies leaves at worst an unpublished record. Either side may be hostile: the reader
 * reads each header once and checks it, and the writer bounds the position that it is told.
 */
#ifndef UCT_SHM_RING_H
#define UCT_SHM_RING_H

#include <ucs/sys/arith.h>
#include <ucs/sys/compiler_def.h>

#include <stdatomic.h>
#include <string.h>

#define RING_MAX_LINES 512
#define RING_FIRST_BODY 48 /* the bytes of a body that share the header's line */
#define RING_MAX_LENGTH ((1u << 20) - 1)

typedef struct {
    _Atomic uint64_t header;
    uint64_t word;
    char body[RING_FIRST_BODY];
} ring_line_t;

_Static_assert(sizeof(ring_line_t) == UCS_CACHE_LINE, "a line of the ring is a cache line");

typedef enum {
    RING_INLINE, /* the body follows, over as many lines as it needs */
    RING_POOLED, /* the line holds the body's offset in the writer's pool */
    RING_WRAP,   /* the rest of this lap is empty */
    RING_GROW    /* all later records are in the large ring */
} ring_kind_t;

/* The writer is deep in a burst, so more will probably follow at once. */
#define RING_IN_BURST (1u << 10)

/*
 * A header is a stamp, which tells a new record from one of an earlier lap, above a label. From the
 * top: 31 bits of position, a set bit, 20 of length, 2 of flags, 2 of kind, 8 of type.
 */
static inline uint32_t ring_stamp(uint64_t position)
{
    return (uint32_t)position * 2 + 1;
}

static inline uint32_t ring_label(ring_kind_t kind, unsigned type, size_t length)
{
    return (uint32_t)length << 12 | (uint32_t)kind << 8 | type;
}

/* The header that a record with the same label would have on the next line. */
static inline uint64_t ring_header_after(uint64_t header)
{
    return header + ((uint64_t)(ring_stamp(1) - ring_stamp(0)) << 32);
}

static inline size_t ring_length(uint64_t header)
{
    return (uint32_t)header >> 12;
}

static inline ring_kind_t ring_kind(uint64_t header)
{
    return (ring_kind_t)(header >> 8 & 3);
}

static inline unsigned ring_type(uint64_t header)
{
    return header & 0xff;
}

static inline char *ring_body(ring_line_t *line)
{
    return (char *)line + offsetof(ring_line_t, body);
}

static inline uint32_t ring_lines_for(size_t length)
{
    return (uint32_t)((offsetof(ring_line_t, body) + length + UCS_CACHE_LINE - 1) / UCS_CACHE_LINE);
}

/*
 * The longest body for a ring of this many lines. With longer ones, the skipped end of a lap and
 * what the reader has yet to report could leave no room for ever.
 */
static inline size_t ring_max_body(uint32_t size)
{
    return (size_t)(size / 4) * UCS_CACHE_LINE - offsetof(ring_line_t, body);
}

typedef struct {
    ring_line_t *lines;
    uint32_t index;    /* of the next record */
    uint32_t room;     /* lines known to be free from there, within this lap */
    uint64_t position; /* lines written in all */
    uint32_t size;
    uint32_t laps;
    uint64_t start;    /* the position at which this ring came into use */
    uint64_t consumed; /* the reader's position when last seen */
    const _Atomic uint64_t *reported;
    /* Lines that may start with payload, which the reader could mistake for a header. */
    bool stale[RING_MAX_LINES + 1];
} ring_writer_t;

typedef struct {
    ring_line_t *lines;
    uint32_t index;
    uint32_t size;
    uint64_t position;
    uint64_t report_due; /* the position from which the writer must be told */
    _Atomic uint64_t *reported;
} ring_reader_t;

static inline void ring_writer_init(ring_writer_t *writer, ring_line_t *lines, uint32_t size,
                                    const _Atomic uint64_t *reported)
{
    *writer = (ring_writer_t){.lines = lines, .size = size, .reported = reported};
}

static inline ring_line_t *ring_next_line(const ring_writer_t *writer)
{
    return &writer->lines[writer->index];
}

static inline void ring_store_header(ring_writer_t *writer, uint32_t label)
{
    atomic_store_explicit(&ring_next_line(writer)->header,
                          (uint64_t)ring_stamp(writer->position) << 32 | label,
                          memory_order_release);
}

/* Publishes a record of `count` lines, for which there is room. */
static UCS_F_ALWAYS_INLINE void ring_publish(ring_writer_t *writer, uint32_t count, uint32_t label)
{
    uint32_t after = writer->index + count;

    /* One line always stays free, so the reader is done with this one. */
    if (ucs_unlikely(writer->stale[after])) {
        atomic_store_explicit(&writer->lines[after].header, 0, memory_order_relaxed);
        writer->stale[after] = false;
    }
    ring_store_header(writer, label);
    if (count > 1)
        memset(&writer->stale[writer->index + 1], true, count - 1);
    writer->index = after;
    writer->room -= count;
    writer->position += count;
}

/* Loads the reader's position. Acquire, so that its loads come before our stores to those lines. */
static inline uint64_t ring_refresh(ring_writer_t *writer)
{
    uint64_t reported = atomic_load_explicit(writer->reported, memory_order_acquire);

    writer->consumed = ucs_size_clamp(reported, writer->consumed, writer->position);
    return writer->consumed;
}

static inline uint32_t ring_free_lines(const ring_writer_t *writer)
{
    uint64_t unread = writer->position - ucs_size_max(writer->consumed, writer->start);

    return writer->size - 1 - (uint32_t)unread;
}

/* Called when `room` is less than `count`. False if the reader has to catch up first. */
static inline bool ring_make_room(ring_writer_t *writer, uint32_t count)
{
    uint32_t to_end = writer->size - writer->index;
    uint32_t skipped = count > to_end ? to_end : 0;

    if (ring_free_lines(writer) < skipped + count) {
        ring_refresh(writer);
        if (ring_free_lines(writer) < skipped + count)
            return false;
    }
    if (skipped > 0)
        ring_publish(writer, skipped, ring_label(RING_WRAP, 0, 0));
    if (writer->index == writer->size) {
        writer->index = 0;
        writer->laps++;
    }
    writer->room = (uint32_t)ucs_size_min(ring_free_lines(writer), writer->size - writer->index);
    return true;
}

/* Moves to a larger ring, which is zeroed. The free line takes the record, so this never waits. */
static inline void ring_grow(ring_writer_t *writer, ring_line_t *lines, uint32_t size)
{
    writer->index %= writer->size;
    ring_store_header(writer, ring_label(RING_GROW, 0, 0));
    writer->start = ++writer->position;
    writer->lines = lines;
    writer->size = size;
    writer->index = 0;
    writer->room = size - 1;
    memset(writer->stale, false, sizeof(writer->stale));
}

static inline void ring_reader_init(ring_reader_t *reader, ring_line_t *lines, uint32_t size,
                                    _Atomic uint64_t *reported)
{
    *reader =
        (ring_reader_t){.lines = lines, .size = size, .report_due = size / 4, .reported = reported};
}

/* Whether a line holds the record with this stamp, and its header if so. */
static inline bool ring_line_holds(const ring_line_t *line, uint32_t stamp, uint64_t *header)
{
    *header = atomic_load_explicit(&line->header, memory_order_acquire);
    return *header >> 32 == stamp;
}

static inline bool ring_peek(const ring_reader_t *reader, uint64_t *header)
{
    return ring_line_holds(&reader->lines[reader->index], ring_stamp(reader->position), header);
}

/* Moves the reader past `count` lines, which do not pass the end of the lap. */
static inline void ring_consume(ring_reader_t *reader, uint32_t count)
{
    reader->position += count;
    reader->index += count;
    if (reader->index == reader->size)
        reader->index = 0;
}

/* Moves the reader past a RING_GROW record, to the larger ring. */
static inline void ring_follow(ring_reader_t *reader, ring_line_t *lines, uint32_t size)
{
    reader->position++;
    reader->report_due = 0;
    reader->lines = lines;
    reader->size = size;
    reader->index = 0;
}

/* Tells the writer how far the reader has come. */
static inline void ring_report(ring_reader_t *reader)
{
    atomic_store_explicit(reader->reported, reader->position, memory_order_release);
    reader->report_due = reader->position + reader->size / 4;
}

#endif

/*
 * Both ends of the real ring and doorbell in one address space, for ThreadSanitizer. Nothing else
 * orders the two threads, so each ordering in those headers that is weakened shows as a data race.
 */
#include <uct/shm/doorbell.h>
#include <uct/shm/ring.h>

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SMALL_LINES 28
#define LARGE_LINES 64
#define RECORDS 2000

static _Alignas(64) ring_line_t small[SMALL_LINES];
static _Alignas(64) ring_line_t large[LARGE_LINES];
static _Atomic uint64_t reported;

static doorbell_t doorbell;
static uint64_t rung_for[DOORBELL_BITS];

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "wrong %s\n", what);
        _exit(EXIT_FAILURE);
    }
}

/* Each word is the header that a reader will await in its line on the next lap. */
static uint64_t payload(uint64_t position, uint32_t size, size_t word)
{
    size_t line = (offsetof(ring_line_t, body) + word * sizeof(uint64_t)) / UCS_CACHE_LINE;

    return (uint64_t)ring_stamp(position + size + line) << 32;
}

static size_t words_of(uint64_t record, uint32_t size)
{
    return (record * 2654435761u >> 8) % (ring_max_body(size) / sizeof(uint64_t) + 1);
}

static void *write_all(void *unused)
{
    ring_writer_t writer;

    ring_writer_init(&writer, small, SMALL_LINES, &reported);
    for (uint64_t record = 0; record < RECORDS; record++) {
        if (record == RECORDS / 2)
            ring_grow(&writer, large, LARGE_LINES);

        size_t words = words_of(record, writer.size);
        uint32_t lines = ring_lines_for(words * sizeof(uint64_t));
        while (writer.room < lines && !ring_make_room(&writer, lines))
            usleep(1);

        uint64_t *body = (uint64_t *)ring_body(ring_next_line(&writer));
        for (size_t i = 0; i < words; i++)
            body[i] = payload(writer.position, writer.size, i);
        ring_next_line(&writer)->word = record;
        ring_publish(&writer, lines, ring_label(RING_INLINE, 1, words * sizeof(uint64_t)));
    }
    for (uint32_t bit = 0; bit < DOORBELL_BITS; bit++) {
        rung_for[bit] = bit + 1;
        doorbell_ring(&doorbell, bit);
    }
    return NULL;
}

static void check_record(const ring_reader_t *reader, uint64_t header, uint64_t record)
{
    ring_line_t *line = &reader->lines[reader->index];
    const uint64_t *body = (const uint64_t *)ring_body(line);
    size_t words = words_of(record, reader->size);

    require(ring_type(header) == 1 && ring_length(header) == words * sizeof(uint64_t), "header");
    require(line->word == record, "order");
    for (size_t i = 0; i < words; i++)
        require(body[i] == payload(reader->position, reader->size, i), "payload");
}

static void read_ring(void)
{
    ring_reader_t reader;
    uint64_t header;

    ring_reader_init(&reader, small, SMALL_LINES, &reported);
    for (uint64_t record = 0; record < RECORDS;) {
        if (!ring_peek(&reader, &header)) {
            usleep(1);
        } else if (ring_kind(header) == RING_WRAP) {
            ring_consume(&reader, reader.size - reader.index);
        } else if (ring_kind(header) == RING_GROW) {
            ring_follow(&reader, large, LARGE_LINES);
        } else {
            check_record(&reader, header, record++);
            ring_consume(&reader, ring_lines_for(ring_length(header)));
        }
        if (reader.position >= reader.report_due)
            ring_report(&reader);
    }
}

static void answer_doorbell(void)
{
    for (unsigned heard = 0, word = 0; heard < DOORBELL_BITS; word = (word + 1) % DOORBELL_WORDS) {
        if (!doorbell_has_rung(&doorbell, word)) {
            usleep(1);
            continue;
        }
        for (uint64_t bits = doorbell_take(&doorbell, word); bits != 0; bits &= bits - 1, heard++) {
            unsigned bit = word * 64 + (unsigned)__builtin_ctzll(bits);
            require(rung_for[bit] == bit + 1, "value behind the doorbell");
        }
    }
}

int main(void)
{
    pthread_t writer;

    require(pthread_create(&writer, NULL, write_all, NULL) == 0, "result of pthread_create");
    read_ring();
    answer_doorbell();
    pthread_join(writer, NULL);
    return EXIT_SUCCESS;
}

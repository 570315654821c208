/* What grows with the number of queued matches, endpoints and ranks. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>

/* Tags as MPI makes them: the user's tag is on top, and an any-source receive masks the rest. */
enum {
    TAG_SHIFT = 32,
    SOURCE = 0x1234,
    TURN_TAG = 0,
    ROUND = 64,
    ALL_TO_ALL_ROUNDS = 16
};
static const ucp_tag_t any_source = ~(ucp_tag_t)0xffff;

/* The queue stays at its full depth: each round matches 64 scattered entries and replaces them. */
typedef struct {
    uint64_t random; /* the same sequence on both ranks */
    uint64_t *words;
    ucs_status_ptr_t *requests;
} queue_t;

static ucp_tag_t entry_tag(uint64_t entry)
{
    return (entry + 1) << TAG_SHIFT;
}

static void choose_round(bench_t *bench, unsigned entries[ROUND])
{
    unsigned share = bench->options.count / ROUND;
    queue_t *queue = bench->state;

    for (unsigned i = 0; i < ROUND; i++) {
        queue->random = queue->random * 6364136223846793005ULL + 1442695040888963407ULL;
        /* 37 is odd, so the shares are each visited once, out of posting order. */
        entries[i] = i * 37 % ROUND * share + (unsigned)((queue->random >> 32) * share >> 32);
    }
}

static void send_entry(bench_t *bench, unsigned entry)
{
    queue_t *queue = bench->state;

    queue->requests[entry] =
        bench_send(bench->peer, &queue->words[entry], sizeof(uint64_t), entry_tag(entry) | SOURCE);
}

static void send_round(bench_t *bench, const unsigned entries[ROUND])
{
    queue_t *queue = bench->state;

    for (unsigned i = 0; i < ROUND; i++) {
        send_entry(bench, entries[i]);
    }
    for (unsigned i = 0; i < ROUND; i++) {
        bench_wait(bench, queue->requests[entries[i]]);
    }
}

static void post_entry(bench_t *bench, unsigned entry)
{
    queue_t *queue = bench->state;

    queue->words[entry] = 0;
    queue->requests[entry] =
        bench_recv(bench, &queue->words[entry], sizeof(uint64_t), entry_tag(entry), any_source);
}

static void check_entry(uint64_t word, unsigned entry)
{
    if (word != entry_tag(entry)) {
        bench_fail("receive %u matched the wrong message", entry);
    }
}

static void give_turn(bench_t *bench)
{
    bench_wait(bench, bench_send(bench->peer, NULL, 0, TURN_TAG));
}

static void await_turn(bench_t *bench)
{
    bench_wait(bench, bench_recv(bench, NULL, 0, TURN_TAG, UINT64_MAX));
}

static queue_t *make_queue(bench_t *bench)
{
    static queue_t queue;
    unsigned depth = bench->options.count;

    if (depth < ROUND) {
        bench_fail("--count is %u: this test needs at least %d", depth, ROUND);
    }
    queue.words = bench_allocate(depth * sizeof(*queue.words));
    queue.requests = bench_allocate(depth * sizeof(*queue.requests));
    for (unsigned entry = 0; entry < depth; entry++) {
        queue.words[entry] = entry_tag(entry);
    }
    bench->state = &queue;
    return &queue;
}

static void match_posted(bench_t *bench, uint64_t rounds)
{
    queue_t *queue = bench->state;
    unsigned entries[ROUND];

    while (rounds-- > 0) {
        choose_round(bench, entries);
        if (bench->rank == 0) {
            send_round(bench, entries);
            await_turn(bench);
            continue;
        }
        for (unsigned i = 0; i < ROUND; i++) {
            bench_wait(bench, queue->requests[entries[i]]);
            check_entry(queue->words[entries[i]], entries[i]);
            post_entry(bench, entries[i]);
        }
        give_turn(bench);
    }
}

void bench_match_posted(bench_t *bench)
{
    make_queue(bench);
    for (unsigned entry = 0; bench->rank == 1 && entry < bench->options.count; entry++) {
        post_entry(bench, entry);
    }
    bench_measure(bench, match_posted, 1, ROUND);
}

static void probe_entry(bench_t *bench, unsigned entry)
{
    ucp_request_param_t param;
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    uint64_t word = 0;

    while (!(message = ucp_tag_probe_nb(bench->worker, entry_tag(entry), any_source, 1, &info))) {
        ucp_worker_progress(bench->worker);
    }
    param.op_attr_mask = 0;
    bench_wait(bench, ucp_tag_msg_recv_nbx(bench->worker, &word, sizeof(word), message, &param));
    check_entry(word, entry);
}

static void match_unexpected(bench_t *bench, uint64_t rounds)
{
    unsigned entries[ROUND];

    while (rounds-- > 0) {
        choose_round(bench, entries);
        if (bench->rank == 0) {
            await_turn(bench);
            send_round(bench, entries);
            give_turn(bench);
            continue;
        }
        for (unsigned i = 0; i < ROUND; i++) {
            probe_entry(bench, entries[i]);
        }
        give_turn(bench);
        await_turn(bench);
    }
}

void bench_match_unexpected(bench_t *bench)
{
    const queue_t *queue = make_queue(bench);

    if (bench->rank == 0) {
        for (unsigned entry = 0; entry < bench->options.count; entry++) {
            send_entry(bench, entry);
            bench_wait(bench, queue->requests[entry]);
        }
        give_turn(bench);
    } else {
        await_turn(bench);
    }
    bench_measure(bench, match_unexpected, 1, ROUND);
}

/* Each endpoint carries a message, so work that a library puts off until then is counted. */
void bench_endpoints(bench_t *bench)
{
    unsigned count = bench->options.count;
    uint64_t start, word;

    (bench->rank == 0 ? give_turn : await_turn)(bench);
    bench_pair_barrier(bench);
    start = bench_now_ns();
    for (unsigned entry = 0; entry < count; entry++) {
        if (bench->rank == 0) {
            word = entry_tag(entry);
            bench_wait(bench, bench_send(bench_connect(bench, 1), &word, sizeof(word), word));
        } else {
            bench_wait(bench, bench_recv(bench, &word, sizeof(word), entry_tag(entry), UINT64_MAX));
            check_entry(word, entry);
        }
    }
    bench_pair_barrier(bench);
    if (bench->rank == 0) {
        bench_report(bench, (double)(bench_now_ns() - start) / count, "ns", count);
    }
}

/* A page that several ranks map is divided among them, so the sum counts it once. */
static uint64_t resident_shared_bytes(void)
{
    static const char label[] = "Pss_Shmem:";
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    char line[256];

    while (file != NULL && fgets(line, sizeof(line), file) != NULL) {
        if (strncmp(line, label, strlen(label)) == 0) {
            fclose(file);
            return strtoull(line + strlen(label), NULL, 10) * 1024;
        }
    }
    bench_fail("/proc/self/smaps_rollup has no %s line: this test needs Linux 5.3", label);
}

void bench_shared_memory(bench_t *bench)
{
    unsigned ranks = bench->ranks;
    ucs_status_ptr_t sends[BENCH_MAX_RANKS];
    ucp_ep_h eps[BENCH_MAX_RANKS];
    size_t size = bench->options.size;

    bench_make_buffers(bench, 1, true, true);
    for (unsigned rank = 0; rank < ranks; rank++) {
        eps[rank] = bench_connect(bench, rank);
    }
    for (unsigned round = 0; round < ALL_TO_ALL_ROUNDS; round++) {
        const char *message = bench_prepare(&bench->send, round);

        for (unsigned i = 0; i < ranks; i++) {
            sends[i] = bench_send(eps[(bench->rank + i) % ranks], message, size, round);
        }
        for (unsigned i = 0; i < ranks; i++) {
            bench_wipe(&bench->recv);
            bench_wait_asleep(bench, bench_recv(bench, bench->recv.base, size, round, UINT64_MAX));
            bench_check(&bench->recv, round);
        }
        for (unsigned i = 0; i < ranks; i++) {
            bench_wait_asleep(bench, sends[i]);
        }
    }
    bench_all_barrier(bench);
    atomic_fetch_add(&bench->control->shared_bytes, resident_shared_bytes());
    bench_all_barrier(bench);
    if (bench->rank == 0) {
        bench_report(bench, (double)atomic_load(&bench->control->shared_bytes) / ranks, "bytes",
                     (uint64_t)ranks * ranks * ALL_TO_ALL_ROUNDS);
    }
}

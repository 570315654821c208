/* The loops of the one-sided tests, from the send memory here to the receive memory there. */
#include "rma.h"

#include "loop.h"
#include "memory.h"
#include "messages.h"

#include <inttypes.h>
#include <string.h>

static uint8_t marker(uint64_t message)
{
    return 1 + message % 2;
}

void perf_prepare_rma(perf_thread_t *thread)
{
    const perf_run_t *run = thread->run;

    thread->words = perf_allocate(run->params->window, 2 * sizeof(uint64_t));
    if (run->test->operation == PERF_GET) {
        for (size_t slot = 0; slot < thread->memory[PERF_RECV].slots; slot++) {
            perf_fill(thread, PERF_RECV, slot);
        }
    }
    for (uint64_t slot = 0; run->test->ping_pong && slot < 2; slot++) {
        uint8_t byte = marker(slot);

        perf_memory_write(thread, PERF_SEND, slot, run->size - 1, &byte, 1);
    }
}

static inline ucs_status_ptr_t start_transfer(perf_thread_t *thread, bool is_put, uint64_t message)
{
    const perf_memory_t *local = &thread->memory[PERF_SEND];
    /* Both sides lay their memory out alike. */
    const perf_memory_t *remote = &thread->memory[PERF_RECV];
    uint64_t address = thread->remote_base + perf_slot(remote, message) * remote->slot_size;
    void *buffer = perf_buffer(local, message);
    size_t count = perf_count(local);

    if (perf_has(thread, PERF_VERIFY)) {
        (is_put ? perf_fill : perf_wipe)(thread, PERF_SEND, message);
    }
    if (is_put) {
        return ucp_put_nbx(thread->ep, buffer, count, address, thread->remote_key, &local->param);
    }
    return ucp_get_nbx(thread->ep, buffer, count, address, thread->remote_key, &local->param);
}

static inline void store_word(uint64_t *word, size_t size, uint64_t value)
{
    uint32_t narrow = (uint32_t)value;

    if (size == sizeof(narrow)) {
        memcpy(word, &narrow, sizeof(narrow));
    } else {
        *word = value;
    }
}

/* Each kind of atomic moves the target from n to n + 1, so operation n must find n there. */
static inline ucs_status_ptr_t start_atomic(perf_thread_t *thread, perf_operation_t operation,
                                            uint64_t message, size_t place)
{
    uint64_t *operand = &thread->words[2 * place], *reply = operand + 1;
    size_t size = thread->run->size;
    ucp_atomic_op_t opcode = UCP_ATOMIC_OP_ADD;
    ucp_request_param_t param;

    param.op_attr_mask =
        UCP_OP_ATTR_FIELD_DATATYPE | (operation != PERF_ADD ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    param.datatype = ucp_dt_make_contig(size);
    param.reply_buffer = reply;
    store_word(reply, size, message + 1);
    if (operation == PERF_SWAP) {
        opcode = UCP_ATOMIC_OP_SWAP;
        store_word(operand, size, message + 1);
    } else if (operation == PERF_CSWAP) {
        opcode = UCP_ATOMIC_OP_CSWAP;
        store_word(operand, size, message);
    } else {
        store_word(operand, size, 1);
    }
    return ucp_atomic_op_nbx(thread->ep, opcode, operand, 1, thread->remote_base,
                             thread->remote_key, &param);
}

static void verify_reply(const perf_thread_t *thread, uint64_t message, size_t place)
{
    uint64_t expected = 0;

    store_word(&expected, thread->run->size, message);
    if (memcmp(&thread->words[2 * place + 1], &expected, thread->run->size) != 0) {
        perf_fail("wrong data in the reply to atomic operation %" PRIu64, message);
    }
}

static inline ucs_status_ptr_t start(perf_thread_t *thread, uint64_t message, size_t place)
{
    perf_operation_t operation = thread->run->test->operation;

    if (operation == PERF_PUT || operation == PERF_GET) {
        return start_transfer(thread, operation == PERF_PUT, message);
    }
    return start_atomic(thread, operation, message, place);
}

static inline void finish(perf_thread_t *thread, uint64_t message, size_t place)
{
    perf_operation_t operation = thread->run->test->operation;

    perf_wait(thread, thread->requests[PERF_SEND][place]);
    if (perf_has(thread, PERF_VERIFY) && operation == PERF_GET) {
        perf_verify(thread, PERF_SEND, message, perf_slot(&thread->memory[PERF_RECV], message));
    } else if (perf_has(thread, PERF_VERIFY) && operation >= PERF_FADD) {
        verify_reply(thread, message, place);
    }
}

static void one_way(perf_thread_t *thread, uint64_t first, uint64_t end)
{
    uint64_t window = thread->run->params->window;
    size_t place = 0;

    for (uint64_t message = first; message < end + window; message++) {
        if (message >= first + window) {
            finish(thread, message - window, place);
        }
        if (message < end) {
            thread->requests[PERF_SEND][place] = start(thread, message, place);
            perf_count_iteration(thread);
        }
        place = place + 1 < window ? place + 1 : 0;
    }
    perf_wait(thread, ucp_ep_flush_nbx(thread->ep, &(ucp_request_param_t){0}));
}

/* The target learns of a window of puts by a message, and checks it before the next is written. */
static void verified_puts(perf_thread_t *thread, uint64_t end)
{
    const perf_run_t *run = thread->run;

    for (uint64_t first = thread->next, last; first < end; first = last) {
        last = end - first < run->params->window ? end : first + run->params->window;
        if (run->initiator || run->test->ping_pong) {
            one_way(thread, first, last);
        }
        perf_meet_peer(thread);
        for (uint64_t message = first; (run->responder || run->test->ping_pong) && message < last;
             message++) {
            perf_verify(thread, PERF_RECV, message, message);
        }
        perf_meet_peer(thread);
    }
}

static void await_marker(perf_thread_t *thread, uint64_t message)
{
    while (perf_memory_last_byte(thread, PERF_RECV) != marker(message)) {
        perf_check_deadline(thread);
        if (!perf_has(thread, PERF_ONE_SIDED)) {
            ucp_worker_progress(thread->worker);
        }
    }
}

/* Each side watches its last byte. Two send buffers that end differently take turns. */
static void put_ping_pong(perf_thread_t *thread, uint64_t end)
{
    for (uint64_t message = thread->next; message < end; message++) {
        if (!thread->run->initiator) {
            await_marker(thread, message);
        }
        perf_wait(thread, start_transfer(thread, true, message));
        if (thread->run->initiator) {
            await_marker(thread, message);
            perf_count_iteration(thread);
        }
    }
}

void perf_loop_rma(perf_thread_t *thread, uint64_t count)
{
    const perf_test_t *test = thread->run->test;
    uint64_t end = thread->next + count;

    if (test->operation == PERF_PUT && perf_has(thread, PERF_VERIFY)) {
        verified_puts(thread, end);
    } else if (test->ping_pong) {
        put_ping_pong(thread, end);
    } else if (thread->run->initiator) {
        one_way(thread, thread->next, end);
        if (test->operation == PERF_ADD && perf_has(thread, PERF_VERIFY)) {
            /* A compare-and-swap reads the sum, and counts as one more addition. */
            perf_wait(thread, start_atomic(thread, PERF_CSWAP, end, 0));
            verify_reply(thread, end++, 0);
        }
    }
    thread->next = end;
}

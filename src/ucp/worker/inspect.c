#include <ucp/worker/inspect.h>

#include <ucs/net/acceptor.h>
#include <ucs/stats/inspect_wire.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/unix_socket.h>

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* All under the async lock. */
static struct {
    bool is_open;
    unsigned fork_generation;
    ucs_list_t workers;
    ucs_acceptor_t acceptor;
    ucs_timer_t tick;
    uint64_t epoch_ns;
} inspector;

void ucp_inspect_look(ucp_worker_t *worker)
{
    unsigned count = ucp_worker_peek_progress(worker);

    if (count != ucp_worker_top(worker)->inspected.progress_count)
        ucp_worker_top(worker)->inspected.progress_seconds = ucp_coarse_seconds();
    ucp_worker_top(worker)->inspected.progress_count = count;
}

static void on_tick(ucs_timer_t *timer)
{
    /* From the real clock, since a stopped process misses ticks. */
    ucp_coarse_clock = (uint32_t)((ucs_now_ns() - inspector.epoch_ns) / UCS_NS_PER_S);
    ucs_list_for_each (top, &inspector.workers, ucp_worker_top_t, inspected.link)
        ucp_inspect_look(&top->base);
    ucs_timer_start(timer, UCS_NS_PER_S);
}

static bool answer(ucs_acceptor_t *acceptor, int fd, const ucs_hello_received_t *received)
{
    static const char refusal[] = "refused\n";

    if (ucs_unix_peer(fd).uid != geteuid()) {
        send(fd, refusal, strlen(refusal), MSG_DONTWAIT | MSG_NOSIGNAL);
        return false;
    }

    char *text = malloc(UCS_INSPECT_MAX_ANSWER);
    if (text != NULL)
        send(fd, text, ucp_snapshot_take(&inspector.workers, text, UCS_INSPECT_MAX_ANSWER),
             MSG_DONTWAIT | MSG_NOSIGNAL);
    free(text);
    return false;
}

static bool start_listening(void)
{
    ucs_unix_name_t name =
        ucs_unix_name("", UCS_INSPECT_SOCKET "%d.%" PRIx64, (int)getpid(), ucs_random_id());
    int fd = ucs_unix_listen(&name, SOCK_STREAM, 8);

    if (fd < 0 || ucs_acceptor_start(&inspector.acceptor, fd, UCS_INSPECT_MAGIC, answer) != UCS_OK)
        return false;
    ucs_list_init(&inspector.workers);
    inspector.fork_generation = ucs_fork_generation();
    inspector.epoch_ns = ucs_now_ns() - ucp_coarse_seconds() * UCS_NS_PER_S;
    inspector.tick = (ucs_timer_t){.expired = on_tick};
    ucs_timer_start(&inspector.tick, UCS_NS_PER_S);
    return true;
}

void ucp_inspect_add(ucp_worker_t *worker)
{
    if (!worker->context->settings.inspect)
        return;

    ucs_async_lock();
    /* A forked child has lost its parent's thread and socket, and starts afresh. */
    if (!inspector.is_open || inspector.fork_generation != ucs_fork_generation())
        inspector.is_open = start_listening();
    if (inspector.is_open) {
        ucp_worker_top(worker)->inspected.progress_seconds = ucp_coarse_seconds();
        ucs_list_append(&inspector.workers, &ucp_worker_top(worker)->inspected.link);
    }
    ucs_async_unlock();
}

void ucp_inspect_remove(ucp_worker_t *worker)
{
    ucs_async_lock();
    if (ucp_worker_top(worker)->inspected.link.next != NULL) {
        ucs_list_remove(&ucp_worker_top(worker)->inspected.link);
        if (ucs_list_is_empty(&inspector.workers)) {
            ucs_timer_stop(&inspector.tick);
            ucs_acceptor_stop(&inspector.acceptor);
            inspector.is_open = false;
        }
    }
    ucs_async_unlock();
}

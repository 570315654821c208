#include <uct/shm/process.h>

#include <ucs/log/log.h>
#include <ucs/net/acceptor.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SHM_MAGIC 0x53574e4cu /* "LNWS" */
#define RETRY_NS (5 * UCS_NS_PER_MS)
#define MESSAGES_PER_TURN 64

typedef struct {
    bool is_open;
    ucs_acceptor_t acceptor;
    ucs_unix_name_t name;
} listener_t;

static struct {
    unsigned holders;
    uint64_t id;
    listener_t abstract;
    listener_t in_folder;
    ucs_list_t processes; /* each is held while it is on this list */
} service;

static ucs_unix_name_t socket_name(const char *folder, uint64_t id)
{
    return ucs_unix_name(folder, "laneway-%016" PRIx64, id);
}

/* ---- Ending ---- */

void shm_outgoing_withdraw(shm_outgoing_t *outgoing)
{
    ucs_list_remove(&outgoing->in_outbox);
    if (outgoing->owns_first_fd)
        ucs_fd_close(&outgoing->fds[0]);
    free(outgoing);
}

void shm_process_release(shm_process_t *process)
{
    if (--process->holders > 0)
        return;
    shm_peer_heap_cleanup(process);
    ucs_map_clear(&process->links);
    ucs_fd_close(&process->watch.fd);
    free(process);
}

/* It may have been freed when this returns. */
static void hang_up(shm_process_t *process, ucs_status_t status)
{
    process->dead = true;
    shutdown(process->watch.fd, SHUT_RDWR);
    ucs_watch_stop(&process->watch);
    ucs_timer_stop(&process->retry);
    ucs_list_remove(&process->in_service);
    shm_links_notify(process, status);
    ucs_list_for_each_safe (outgoing, &process->outbox, shm_outgoing_t, in_outbox)
        shm_outgoing_withdraw(outgoing);
    shm_process_release(process);
}

/* ---- Sending ---- */

static void retry_soon(shm_process_t *process)
{
    if (process->retry.deadline_ns == 0)
        ucs_timer_start(&process->retry, RETRY_NS);
}

/* False if it has to be tried again. A peer that has gone is left for the reading side to see. */
static bool send_now(const shm_process_t *process, const shm_outgoing_t *outgoing)
{
    if (ucs_unix_send(process->watch.fd, &outgoing->control, sizeof(outgoing->control),
                      outgoing->fds, outgoing->fd_count))
        return true;
    /* Descriptors in flight count against the limit, summed over all the user's processes. */
    if (!ucs_socket_would_block() && errno != ETOOMANYREFS && errno != ENOMEM && errno != ENOBUFS)
        shutdown(process->watch.fd, SHUT_RDWR);
    return false;
}

static bool deliver(shm_process_t *process, const shm_outgoing_t *outgoing)
{
    if (!process->is_connected || !send_now(process, outgoing))
        return false;
    if (outgoing->link != NULL)
        shm_link_introduced(outgoing->link);
    return true;
}

/* False if something still waits. */
static bool flush_outbox(shm_process_t *process)
{
    ucs_list_for_each_safe (outgoing, &process->outbox, shm_outgoing_t, in_outbox) {
        if (!deliver(process, outgoing))
            return false;
        shm_outgoing_withdraw(outgoing);
    }
    return true;
}

shm_outgoing_t *shm_process_post(shm_process_t *process, const shm_outgoing_t *outgoing)
{
    if (!process->dead && !(flush_outbox(process) && deliver(process, outgoing))) {
        shm_outgoing_t *waiting = malloc(sizeof(*waiting));

        if (waiting != NULL) {
            *waiting = *outgoing;
            ucs_list_append(&process->outbox, &waiting->in_outbox);
            retry_soon(process);
            return waiting;
        }
        shutdown(process->watch.fd, SHUT_RDWR);
    }
    if (outgoing->owns_first_fd)
        ucs_fd_close(&(int){outgoing->fds[0]});
    return NULL;
}

void shm_process_tell(shm_process_t *process, shm_control_kind_t kind, uint64_t worker)
{
    const shm_outgoing_t outgoing = {.control = {.kind = kind, .to_worker = worker}};

    if (send_now(process, &outgoing))
        return;
    ucs_async_lock();
    shm_process_post(process, &outgoing);
    ucs_async_unlock();
}

/* ---- Receiving ---- */

/* Returns 0 after a message, and else an errno value: EPIPE for a hang-up or nonsense. */
static int read_control(shm_process_t *process)
{
    shm_control_t control;
    int fds[UCS_UNIX_MAX_FDS];
    /* Only a peek, or running out of descriptors would lose what the peer has reported as sent. */
    ssize_t length = ucs_unix_receive(process->watch.fd, &control, sizeof(control), fds,
                                      UCS_UNIX_MAX_FDS, MSG_PEEK);
    int error = length < 0 ? errno : 0;

    while (length > 0 && recv(process->watch.fd, &control, 0, 0) < 0 && errno == ECONNRESET)
        continue;
    if (error == 0 && (length != sizeof(control) || control.kind > SHM_HEAP))
        error = EPIPE;
    else if (error == 0 && control.kind >= SHM_ASK_HEAP)
        shm_heap_control_handler(process, &control, fds);
    else if (error == 0)
        shm_link_control_handler(process, &control, fds);
    for (int i = 0; i < UCS_UNIX_MAX_FDS; i++)
        ucs_fd_close(&fds[i]);
    return error;
}

/* The same for the answer to our hello, which comes before any control message. */
static int read_answer(shm_process_t *process)
{
    ucs_hello_received_t answer;

    /* A reset is reported once, ahead of what the peer sent before it went. */
    ucs_socket_error(process->watch.fd);

    ucs_status_t status = ucs_hello_receive(process->watch.fd, SHM_MAGIC, &answer);
    if (status != UCS_OK)
        return status == UCS_INPROGRESS ? EAGAIN : EPIPE;
    process->wire = answer.wire;
    return 0;
}

/* False if a message has to wait for a descriptor. The process may have been freed otherwise. */
static bool read_messages(shm_process_t *process, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        int error = process->wire.version == 0 ? read_answer(process) : read_control(process);

        if (error == 0 || error == ECONNRESET || error == EINTR)
            continue;
        if (error == EMFILE || error == ENOMEM) {
            ucs_log_once(UCS_LOG_LEVEL_WARN, "a local peer has to wait: %s", ucs_errno_text(error));
            ucs_watch_stop(&process->watch);
            retry_soon(process);
            return false;
        }
        if (error != EAGAIN)
            hang_up(process, UCS_ERR_CONNECTION_RESET);
        break;
    }
    return true;
}

static void read_some(ucs_watch_t *watch)
{
    read_messages(ucs_container_of(watch, shm_process_t, watch), MESSAGES_PER_TURN);
}

bool shm_service_catch_up(void)
{
    bool has_caught_up = ucs_acceptor_catch_up(&service.abstract.acceptor);

    if (service.in_folder.is_open)
        has_caught_up &= ucs_acceptor_catch_up(&service.in_folder.acceptor);
    ucs_list_for_each_safe (process, &service.processes, shm_process_t, in_service) {
        int bytes = 0;

        ioctl(process->watch.fd, FIONREAD, &bytes);
        if (bytes > 0)
            has_caught_up &= read_messages(process, (size_t)bytes / sizeof(shm_control_t) + 1);
    }
    return has_caught_up;
}

void shm_add_pending_guards(void)
{
    ucs_async_lock();
    if (service.holders > 0)
        shm_service_catch_up();
    ucs_async_unlock();
}

/* ---- Connecting ---- */

/* Memory is shared only with the same user. False, with errno, for any other. */
static bool identify(shm_process_t *process)
{
    struct ucred peer = ucs_unix_peer(process->watch.fd);

    if (peer.uid != geteuid()) {
        errno = EACCES;
        return false;
    }
    process->pid = peer.pid;
    return true;
}

/* Returns 0 or an errno value. After EAGAIN, as for a full backlog, it is tried again. */
static int dial(shm_process_t *process)
{
    ucs_fd_close(&process->watch.fd);
    if ((process->watch.fd = ucs_unix_open(SOCK_SEQPACKET | SOCK_NONBLOCK)) < 0 ||
        !ucs_unix_connect(process->watch.fd, &process->name) || !identify(process))
        return errno;
    /* An acceptor that is crowded drops a connection whose hello is slow to come. */
    if (ucs_hello_send(process->watch.fd, ucs_hello_make(SHM_MAGIC, process->id, service.id, 0),
                       NULL, 0) != UCS_OK)
        return EAGAIN;
    process->is_connected = true;
    return 0;
}

static void resume(shm_process_t *process)
{
    if (!process->is_connected || ucs_watch_start(&process->watch, EPOLLIN) != UCS_OK ||
        !flush_outbox(process))
        retry_soon(process);
}

static void retry(ucs_timer_t *timer)
{
    shm_process_t *process = ucs_container_of(timer, shm_process_t, retry);
    int error = process->is_connected ? 0 : dial(process);

    if (error == 0 || error == EAGAIN || error == EMFILE)
        resume(process);
    else
        hang_up(process, UCS_ERR_UNREACHABLE);
}

static shm_process_t *create_process(uint64_t id, int fd)
{
    shm_process_t *process = malloc(sizeof(*process));

    if (process == NULL)
        return NULL;
    *process = (shm_process_t){.watch = {.ready = read_some, .fd = fd},
                               .retry = {.expired = retry},
                               .holders = 1,
                               .id = id,
                               .heap = {.fd = -1}};
    ucs_list_init(&process->outbox);
    ucs_list_init(&process->heap.idle);
    ucs_list_append(&service.processes, &process->in_service);
    return process;
}

static int dial_in(shm_process_t *process, const char *folder)
{
    process->name = socket_name(folder, process->id);
    return dial(process);
}

ucs_status_t shm_process_get(uint64_t id, const char *folder, shm_process_t **result,
                             char why[UCT_MAX_WHY])
{
    ucs_list_for_each (known, &service.processes, shm_process_t, in_service) {
        if (known->id == id) {
            known->holders++;
            *result = known;
            return UCS_OK;
        }
    }

    shm_process_t *process = create_process(id, -1);
    int error = process == NULL ? ENOMEM : dial_in(process, "");
    if (error == ECONNREFUSED && folder[0] != '\0')
        error = dial_in(process, folder);
    if (error == 0 || error == EAGAIN) {
        resume(process);
        process->holders++;
        *result = process;
        return UCS_OK;
    }

    bool is_gone = error == ECONNREFUSED || error == ENOENT;
    if (process != NULL)
        hang_up(process, UCS_ERR_UNREACHABLE);
    snprintf(why, UCT_MAX_WHY, "%s",
             is_gone           ? "its process has ended, or does not see the same UCX_SHM_DIR"
             : error == EACCES ? "it belongs to another user"
                               : ucs_errno_text(error));
    return is_gone || error == EACCES ? UCS_ERR_UNREACHABLE : ucs_errno_status(error);
}

/* ---- Listening ---- */

static bool accept_process(ucs_acceptor_t *acceptor, int fd, const ucs_hello_received_t *received)
{
    const ucs_hello_t *hello = &received->hello;
    shm_process_t *process = hello->to == service.id ? create_process(hello->from, fd) : NULL;

    if (process == NULL)
        return false;
    if (!identify(process)) {
        hang_up(process, UCS_ERR_UNREACHABLE);
        return true;
    }
    /* If the peer has gone already, what it sent is still to be read. */
    if (ucs_hello_send(fd, ucs_hello_answer(hello, UCS_OK), NULL, 0) != UCS_OK)
        shutdown(fd, SHUT_RDWR);
    process->wire = received->wire;
    process->is_connected = true;
    resume(process);
    return true;
}

static void stop_listening(listener_t *listener)
{
    if (listener->is_open)
        ucs_acceptor_stop(&listener->acceptor);
    ucs_unix_remove(&listener->name);
    listener->is_open = false;
}

static ucs_status_t start_listening(listener_t *listener, const char *folder)
{
    listener->name = socket_name(folder, service.id);

    int fd = ucs_unix_listen(&listener->name, SOCK_SEQPACKET, SOMAXCONN);
    if (fd < 0)
        return ucs_report_errno(folder[0] == '\0' ? "listen for local peers"
                                                  : "listen in the folder named by UCX_SHM_DIR");

    ucs_status_t status = ucs_acceptor_start(&listener->acceptor, fd, SHM_MAGIC, accept_process);
    listener->is_open = status == UCS_OK;
    if (status != UCS_OK)
        stop_listening(listener);
    return status;
}

ucs_status_t shm_service_hold(const char *folder, shm_address_t *address)
{
    ucs_status_t status = UCS_OK;

    if (service.holders++ == 0) {
        service.id = ucs_random_id();
        ucs_list_init(&service.processes);
        status = start_listening(&service.abstract, "");
    }
    if (status == UCS_OK && folder[0] != '\0' && !service.in_folder.is_open)
        status = start_listening(&service.in_folder, folder);
    *address = (shm_address_t){service.id, folder[0] != '\0'};
    if (status != UCS_OK)
        shm_service_release();
    return status;
}

void shm_service_release(void)
{
    if (--service.holders > 0)
        return;
    ucs_list_for_each_safe (process, &service.processes, shm_process_t, in_service)
        hang_up(process, UCS_ERR_CONNECTION_RESET);
    stop_listening(&service.in_folder);
    stop_listening(&service.abstract);
}

/* The socket in a folder is the one thing here that the kernel would not clean up. */
__attribute__((destructor)) static void remove_socket_at_exit(void)
{
    ucs_unix_remove(&service.in_folder.name);
}

static void start_afresh_in_child(void)
{
    memset(&service, 0, sizeof(service));
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

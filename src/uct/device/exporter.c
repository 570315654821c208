/* The thread that gives importers their handles, and telling them to let go. See share_wire.h. */
#include <uct/device/share_wire.h>

#include <ucs/container/list.h>
#include <ucs/log/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define WITHDRAW_PATIENCE_SECONDS 1
#define RETRY_ACCEPT_US 20000

/* Only the thread removes one, so it needs no lock to use the descriptor. */
typedef struct {
    ucs_list_t link;
    int fd;
    uint64_t told;     /* the serial of the last WITHDRAW */
    uint64_t released; /* and of the last RELEASED */
    bool is_late;
} importer_t;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t answered;
    atomic_bool is_serving;
    uct_share_thread_t thread;
    int listener;
    ucs_list_t importers;
    uint64_t last_serial;
} exporter;

void uct_exporter_open(void)
{
    pthread_mutex_init(&exporter.lock, NULL);
    pthread_cond_init(&exporter.answered, NULL);
    exporter.is_serving = false;
    ucs_list_init(&exporter.importers);
}

/* Needs the lock. False if some have to wait, for want of a descriptor. */
static bool accept_importers(void)
{
    for (int fd; (fd = uct_share_accept(exporter.listener)) >= 0 || errno == EACCES;) {
        importer_t *importer = fd < 0 ? NULL : calloc(1, sizeof(*importer));

        if (importer != NULL && uct_share_thread_watch(&exporter.thread, fd, importer) == UCS_OK) {
            importer->fd = fd;
            ucs_list_append(&exporter.importers, &importer->link);
        } else {
            free(importer);
            ucs_fd_close(&fd);
        }
    }
    return errno == EAGAIN;
}

static void remove_importer(importer_t *importer)
{
    ucs_list_remove(&importer->link);
    uct_share_thread_unwatch(&exporter.thread, &importer->fd);
    free(importer);
}

static ucs_status_t send_chunk(const uct_memory_t *memory, const uct_md_extent_t *chunk, void *arg)
{
    const importer_t *importer = arg;
    uct_share_message_t message = {.kind = UCT_SHARE_CHUNK, .extent = *chunk};
    int descriptor = -1;
    ucs_status_t status =
        memory->domain->ops.export_extent(&memory->md, chunk, &message.handle, &descriptor);

    if (status == UCS_OK && !uct_share_send(importer->fd, &message, descriptor))
        status = UCS_ERR_CONNECTION_RESET;
    ucs_fd_close(&descriptor);
    return status;
}

static bool answer_fetch(importer_t *importer, const uct_share_message_t *fetch)
{
    uct_memory_t memory;
    ucs_status_t status = UCS_ERR_INVALID_ADDR;

    if (fetch->number != uct_process_id() || (uint32_t)fetch->value >= UCS_MEMORY_TYPE_LAST ||
        !(uct_memory_types() & UCS_BIT(fetch->value)))
        return false;
    if (uct_memory_detect((const void *)fetch->extent.base, (ucs_memory_type_t)fetch->value,
                          &memory) == UCS_OK &&
        memory.domain != NULL && memory.domain->ops.find_extent != NULL) {
        status = uct_share_visit(&memory, fetch->extent.base, fetch->extent.length, send_chunk,
                                 importer);
        if (status != UCS_OK && status != UCS_ERR_CONNECTION_RESET)
            uct_share_warn(memory.domain, true);
    }
    return status != UCS_ERR_CONNECTION_RESET &&
           uct_share_send(importer->fd,
                          &(uct_share_message_t){.kind = UCT_SHARE_END, .value = status}, -1);
}

static void serve(importer_t *importer)
{
    uct_share_message_t message;
    bool is_connected = uct_share_receive(importer->fd, &message, NULL);

    if (is_connected && message.kind == UCT_SHARE_FETCH)
        is_connected = answer_fetch(importer, &message);

    pthread_mutex_lock(&exporter.lock);
    if (!is_connected) {
        remove_importer(importer);
    } else if (message.kind == UCT_SHARE_RELEASED) {
        importer->released = message.number;
        importer->is_late &= importer->released < importer->told;
    }
    pthread_cond_broadcast(&exporter.answered);
    pthread_mutex_unlock(&exporter.lock);
}

static void *run(void *unused)
{
    for (bool is_serving = true; is_serving;) {
        void *ready = uct_share_thread_wait(&exporter.thread, true);

        pthread_mutex_lock(&exporter.lock);
        bool is_starved = ready == &exporter.listener && !accept_importers();
        is_serving = exporter.is_serving;
        pthread_mutex_unlock(&exporter.lock);
        if (is_starved)
            usleep(RETRY_ACCEPT_US);
        else if (ready != NULL && ready != &exporter.listener)
            serve(ready);
    }
    return NULL;
}

static ucs_status_t start_serving(void)
{
    exporter.listener = uct_share_listen();
    if (exporter.listener < 0)
        return uct_md_fail(UCS_ERR_NO_RESOURCE, "cannot listen for local peers: %s",
                           ucs_errno_text(errno));

    ucs_status_t status = uct_share_thread_start(&exporter.thread, run);
    if (status != UCS_OK) {
        ucs_fd_close(&exporter.listener);
        uct_share_remove_socket();
        return status;
    }
    /* If this fails, importers hear nothing and stage. */
    uct_share_thread_watch(&exporter.thread, exporter.listener, &exporter.listener);
    exporter.is_serving = true;
    return UCS_OK;
}

ucs_status_t uct_exporter_start(void)
{
    if (exporter.is_serving)
        return UCS_OK;

    pthread_mutex_lock(&exporter.lock);
    ucs_status_t status = exporter.is_serving ? UCS_OK : start_serving();
    pthread_mutex_unlock(&exporter.lock);
    return status;
}

/* The hang-up has importers close all that they have of this process. */
void uct_exporter_close(void)
{
    pthread_mutex_lock(&exporter.lock);
    bool was_serving = atomic_exchange(&exporter.is_serving, false);
    pthread_mutex_unlock(&exporter.lock);
    if (!was_serving)
        return;
    uct_share_thread_join(&exporter.thread);
    ucs_list_for_each_safe (importer, &exporter.importers, importer_t, link)
        remove_importer(importer);
    ucs_fd_close(&exporter.listener);
    uct_share_remove_socket();
}

/* One that was told of `serial`, and has yet to answer it in time; or NULL. */
static importer_t *find_awaited(uint64_t serial)
{
    ucs_list_for_each (importer, &exporter.importers, importer_t, link) {
        if (importer->told >= serial && importer->released < serial && !importer->is_late)
            return importer;
    }
    return NULL;
}

void uct_exporter_withdraw(uint64_t address, uint64_t length)
{
    struct timespec deadline;

    if (!exporter.is_serving)
        return;
    pthread_mutex_lock(&exporter.lock);
    const uct_share_message_t message = {.kind = UCT_SHARE_WITHDRAW,
                                         .number = ++exporter.last_serial,
                                         .extent = {.base = address, .length = length}};

    /* An importer connects before it maps anything, but the thread may not have seen it yet. */
    accept_importers();
    ucs_list_for_each (importer, &exporter.importers, importer_t, link) {
        importer->told = message.number;
        if (!uct_share_send(importer->fd, &message, -1))
            shutdown(importer->fd, SHUT_RDWR);
    }

    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += WITHDRAW_PATIENCE_SECONDS;
    while (find_awaited(message.number) != NULL &&
           pthread_cond_clockwait(&exporter.answered, &exporter.lock, CLOCK_MONOTONIC, &deadline) !=
               ETIMEDOUT)
        continue;
    for (importer_t *late; (late = find_awaited(message.number)) != NULL; late->is_late = true)
        ucs_log(UCS_LOG_LEVEL_DIAG, "a local peer is stopped, or still copies, so GPU memory that "
                                    "was unmapped stays allocated until it lets go");
    pthread_mutex_unlock(&exporter.lock);
}

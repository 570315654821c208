/*
 * A worker's messages to itself. Each link is its own far end. Messages wait in a buffer until the
 * next poll, so that no protocol is entered from inside its own send.
 */
#include <uct/base/base.h>

#include <ucs/sys/arith.h>
#include <ucs/sys/copy.h>

#include <stdlib.h>

#define MAX_BODY (16 * UCS_KIB)
#define BUFFER_SIZE (128 * UCS_KIB)

typedef struct {
    uint32_t type;
    uint32_t length;
    uint64_t word;
    char body[];
} record_t;

typedef struct {
    uct_link_t base;
    ucs_list_t link;
    size_t head;
    size_t tail;
    bool failed;
    uint64_t revocations;
    _Alignas(record_t) char buffer[BUFFER_SIZE];
} self_link_t;

typedef struct {
    uct_iface_t base;
    ucs_list_t links;
} self_iface_t;

/* A send buffer, which may be read until its link revokes any. */
typedef struct {
    const char *address;
    uint64_t revocations;
} buffer_key_t;

static size_t record_size(size_t length)
{
    return ucs_round_up(sizeof(record_t) + length, sizeof(record_t));
}

static void *self_reserve(uct_link_t *base, size_t *length)
{
    self_link_t *link = (self_link_t *)base;

    *length = ucs_size_min(*length, MAX_BODY);
    if (link->tail + record_size(*length) > BUFFER_SIZE)
        return NULL;
    return ((record_t *)&link->buffer[link->tail])->body;
}

static void self_commit(uct_link_t *base, unsigned type, uint64_t word, size_t length)
{
    self_link_t *link = (self_link_t *)base;

    *(record_t *)&link->buffer[link->tail] = (record_t){type, (uint32_t)length, word};
    link->tail += record_size(length);
    ucs_count(base->iface->worker.counters, UCS_COUNTER_SELF_TX_BYTES, length);
    uct_iface_activate(base->iface);
    if (base->iface->worker.may_sleep && link->tail == record_size(length))
        base->iface->worker.events->wake(base->iface->worker.worker);
}

static bool self_send(uct_link_t *link, unsigned type, uint64_t word, const void *body,
                      size_t length)
{
    void *to = self_reserve(link, &length);

    if (to == NULL)
        return false;
    ucs_copy(to, body, length);
    self_commit(link, type, word, length);
    return true;
}

static unsigned deliver(self_link_t *link)
{
    const uct_events_t *events = link->base.iface->worker.events;
    unsigned count = 0;

    /* Handlers may send, and the buffer's size bounds how long that goes on. */
    for (; link->head < link->tail && !link->failed; count++) {
        const record_t *record = (const record_t *)&link->buffer[link->head];
        ucs_status_t status = events->receive[record->type](link->base.owner, record->word,
                                                            record->body, record->length);
        if (status == UCS_ERR_NO_MEMORY)
            return count;
        link->head += record_size(record->length);
        link->failed = status != UCS_OK;
        if (link->failed)
            events->failed(link->base.owner, status, "a message could not be delivered");
    }
    link->head = 0;
    link->tail = 0;
    return count;
}

static ucs_status_t self_arm(uct_iface_t *base)
{
    ucs_list_for_each (link, &((self_iface_t *)base)->links, self_link_t, link) {
        if (link->tail > 0)
            return UCS_ERR_BUSY;
    }
    return UCS_OK;
}

static unsigned self_poll(uct_iface_t *base)
{
    unsigned count = 0;

    ucs_list_for_each (link, &((self_iface_t *)base)->links, self_link_t, link)
        count += deliver(link);
    base->active = self_arm(base) != UCS_OK;
    return count;
}

static bool self_reaches(uct_iface_t *iface, const uct_peer_t *peer, char why[UCT_MAX_WHY])
{
    snprintf(why, UCT_MAX_WHY, "the peer is another worker");
    return peer->id == iface->worker.id;
}

static ucs_status_t self_connect(uct_iface_t *iface, const uct_peer_t *peer, uct_link_t **result,
                                 char why[UCT_MAX_WHY])
{
    self_link_t *link = calloc(1, sizeof(*link));

    if (link == NULL) {
        snprintf(why, UCT_MAX_WHY, "out of memory");
        return UCS_ERR_NO_MEMORY;
    }
    link->base = (uct_link_t){
        .iface = iface, .netdev = iface->transport->netdevs[0].name, .wire = peer->wire};
    ucs_list_append(&((self_iface_t *)iface)->links, &link->link);
    *result = &link->base;
    return UCS_OK;
}

static void self_close_link(uct_link_t *link)
{
    ucs_list_remove(&((self_link_t *)link)->link);
    free(link);
}

static ucs_status_t self_register(uct_transport_t *transport, const uct_region_t *region,
                                  uct_key_t *key, void **handle)
{
    return uct_key_pack(&region->id, sizeof(region->id), key);
}

static ucs_status_t self_attach(uct_link_t *link, const uct_key_t *key, uct_mapping_t **mapping)
{
    uint64_t id;

    return uct_key_unpack(key, &id, sizeof(id)) ? uct_region_attach(id, mapping)
                                                : UCS_ERR_INVALID_PARAM;
}

static void self_revoke(uct_link_t *link)
{
    ((self_link_t *)link)->revocations++;
}

static uint64_t self_revocations(uct_link_t *link, bool of_peer)
{
    return ((self_link_t *)link)->revocations;
}

static ucs_status_t self_register_buffer(uct_link_t *link, const void *address, size_t length,
                                         ucs_memory_type_t type, uct_key_t *key, void **handle)
{
    buffer_key_t buffer = {address, ((self_link_t *)link)->revocations};

    *handle = NULL;
    return uct_key_pack(&buffer, sizeof(buffer), key);
}

static uct_read_rank_t self_rank_read(uct_link_t *link, const uct_key_t *key)
{
    return UCT_READ_FASTER;
}

static ucs_status_t self_read(uct_link_t *link, const uct_key_t *key, size_t offset, void *to,
                              size_t length, ucs_memory_type_t type, uct_completion_t *completion)
{
    buffer_key_t buffer;

    if (!uct_key_unpack(key, &buffer, sizeof(buffer)) ||
        buffer.revocations != ((self_link_t *)link)->revocations)
        return UCS_ERR_CANCELED;
    memmove(to, buffer.address + offset, length);
    ucs_count(link->iface->worker.counters, UCS_COUNTER_SELF_TX_BYTES, length);
    return UCS_OK;
}

static ucs_status_t self_create_iface(uct_transport_t *transport, const uct_worker_t *worker,
                                      uct_iface_t **result)
{
    self_iface_t *iface = malloc(sizeof(*iface));

    if (iface == NULL)
        return UCS_ERR_NO_MEMORY;
    uct_iface_init(&iface->base, transport, worker);
    ucs_list_init(&iface->links);
    *result = &iface->base;
    return UCS_OK;
}

static void self_destroy_iface(uct_iface_t *iface)
{
    free(iface);
}

static ucs_status_t self_open(const ucs_settings_t *settings, uct_transport_t **transport,
                              char why[UCT_MAX_WHY])
{
    *transport = malloc(sizeof(**transport));
    if (*transport == NULL)
        return UCS_ERR_NO_MEMORY;
    /* A rendezvous is copied once, and an eager message twice. */
    **transport = (uct_transport_t){.sizes = {.whole_message = MAX_BODY,
                                              .min_fragment = MAX_BODY,
                                              .max_fragment = MAX_BODY,
                                              .rendezvous = 256 * UCS_KIB,
                                              .bulk_rma = SIZE_MAX,
                                              .latency_s = 3e-8,
                                              .bytes_per_s = 1e10},
                                    .netdev_count = 1,
                                    .netdevs = {{"memory", "within one worker"}}};
    return UCS_OK;
}

static void self_close(uct_transport_t *transport)
{
    free(transport);
}

const uct_transport_ops_t uct_self_transport = {
    .version = UCT_TRANSPORT_VERSION,
    .name = "self",
    .wire_id = 1,
    .caps = UCT_CAP_LOCAL,
    .open = self_open,
    .close = self_close,
    .create_iface = self_create_iface,
    .destroy_iface = self_destroy_iface,
    .poll = self_poll,
    .arm = self_arm,
    .reaches = self_reaches,
    .connect = self_connect,
    .close_link = self_close_link,
    .send = self_send,
    .reserve = self_reserve,
    .commit = self_commit,
    .regions = &(const uct_region_ops_t){.register_region = self_register},
    /* Without a name for it, this serves only rendezvous. */
    .bulk = &(const uct_bulk_ops_t){.register_buffer = self_register_buffer,
                                    .rank_read = self_rank_read,
                                    .read = self_read},
    .mappings = &(const uct_mapping_ops_t){.attach = self_attach},
    .revocation = &(const uct_revocation_ops_t){.revoke = self_revoke, .count = self_revocations},
};

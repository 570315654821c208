/*
 * A correct program for memory checkers to watch. Every buffer that receives is fresh from malloc,
 * and every byte that arrives decides a branch. Addresses and keys go through a system call.
 *
 * With "unfinished" it exits with everything still open. With "overrun" it has a real fault. With
 * "padded" it first sends uninitialised bytes, which must not taint what arrives later.
 */
#include "../../examples/pair.h"

#include <netinet/in.h>
#include <string.h>

enum {
    LONGEST = 3 << 20,
    GET_ROUNDS = 8,
    PADDED_BURST = 600
};

static const size_t sizes[] = {1, 8, 13, 100, 3000, 20000, 300001, LONGEST};
static const ucp_request_param_t plain;
static pair_t pair;
static char source[LONGEST];
static char *volatile am_buffer;
static void *am_receive;
static ucp_ep_h accepted;

static void finish(void *request)
{
    check(wait_for(pair.worker, request), "an operation");
}

static void check_and_free(char *received, size_t size)
{
    if (memcmp(received, source, size) != 0)
        check(UCS_ERR_IO_ERROR, "comparing the data");
    free(received);
}

static void trade_tags(ucp_ep_h ep, size_t size, int is_expected)
{
    char *in = malloc(size);
    void *receive = is_expected ? ucp_tag_recv_nbx(pair.worker, in, size, 1, -1, &plain) : NULL;
    void *send = is_expected ? ucp_tag_send_sync_nbx(ep, source, size, 1, &plain)
                             : ucp_tag_send_nbx(ep, source, size, 1, &plain);
    ucp_tag_recv_info_t info;

    if (!is_expected) {
        ucp_tag_message_h message;

        while ((message = ucp_tag_probe_nb(pair.worker, 1, -1, 1, &info)) == NULL)
            progress(pair.worker);
        receive = ucp_tag_msg_recv_nbx(pair.worker, in, info.length, message, &plain);
    }
    finish(receive);
    finish(send);
    check_and_free(in, size);
    barrier(&pair);
}

static void trade_uninitialised(size_t size)
{
    char *out = malloc(size), *in = malloc(size);
    void *sends[PADDED_BURST];

    for (int i = 0; i < PADDED_BURST; i++)
        sends[i] = ucp_tag_send_nbx(pair.ep, out, size, 2, &plain);
    for (int i = 0; i < PADDED_BURST; i++)
        finish(ucp_tag_recv_nbx(pair.worker, in, size, 2, -1, &plain));
    for (int i = 0; i < PADDED_BURST; i++)
        finish(sends[i]);
    free(in);
    free(out);
}

static void trade_stream(size_t size)
{
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    char *in = malloc(size);
    size_t length;
    void *receive = ucp_stream_recv_nbx(pair.ep, in, size, &length, &whole);

    finish(ucp_stream_send_nbx(pair.ep, source, size, &plain));
    finish(receive);
    check_and_free(in, size);
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    if (memcmp(header, source, header_length) != 0)
        abort();
    am_buffer = malloc(length);
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        am_receive = ucp_am_recv_data_nbx(pair.worker, data, am_buffer, length, &plain);
    else
        memcpy(am_buffer, data, length);
    return UCS_OK;
}

static void trade_active_messages(size_t size)
{
    ucp_request_param_t reply = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = size % 2 ? UCP_AM_SEND_FLAG_REPLY : 0};

    finish(ucp_am_send_nbx(pair.ep, 0, source, size % 7, source, size, &reply));
    while (am_buffer == NULL)
        progress(pair.worker);
    finish(am_receive);
    check_and_free(am_buffer, size);
    am_buffer = am_receive = NULL;
    barrier(&pair);
}

static void add_atomically(uint64_t address, ucp_rkey_h key)
{
    uint64_t zero = 0, *old = malloc(sizeof(*old));
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                 .datatype = ucp_dt_make_contig(sizeof(zero)),
                                 .reply_buffer = old};

    finish(ucp_atomic_op_nbx(pair.ep, UCP_ATOMIC_OP_ADD, &zero, 1, address, key, &param));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    finish(ucp_atomic_op_nbx(pair.ep, UCP_ATOMIC_OP_ADD, &zero, 1, address, key, &param));
    check_and_free((char *)old, sizeof(*old));
}

/* The child polls meanwhile, and so copies a part of each long transfer. */
static void access_remotely(uint64_t address, ucp_rkey_h key, size_t size)
{
    finish(ucp_put_nbx(pair.ep, source, size, address, key, &plain));
    finish(ucp_ep_flush_nbx(pair.ep, &plain));
    for (int round = 0; round < GET_ROUNDS; round++) {
        char *in = malloc(size);

        finish(ucp_get_nbx(pair.ep, in, size, address, key, &plain));
        check_and_free(in, size);
    }
    if (size >= sizeof(uint64_t))
        add_atomically(address, key);
}

static void trade_remote_access(size_t size, int is_allocated)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = is_allocated ? NULL : malloc(size),
                                   .length = size,
                                   .flags = is_allocated ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    char remote_key[NOTE_MAX];
    uint64_t remote_address;
    size_t key_size;
    ucp_mem_h memh;
    ucp_rkey_h key;
    void *packed;

    check(ucp_mem_map(pair.context, &params, &memh), "ucp_mem_map");
    check(ucp_mem_query(memh, &mapped), "ucp_mem_query");
    check(ucp_rkey_pack(pair.context, memh, &packed, &key_size), "ucp_rkey_pack");
    send_note(&pair, packed, key_size);
    send_note(&pair, &mapped.address, sizeof(mapped.address));
    ucp_rkey_buffer_release(packed);
    receive_note(&pair, remote_key, sizeof(remote_key));
    receive_note(&pair, &remote_address, sizeof(remote_address));
    check(ucp_ep_rkey_unpack(pair.ep, remote_key, &key), "ucp_ep_rkey_unpack");

    if (pair.is_parent)
        access_remotely(remote_address, key, size);
    barrier(&pair);
    if (!pair.is_parent && memcmp(mapped.address, source, size) != 0)
        check(UCS_ERR_IO_ERROR, "comparing what was put");
    ucp_rkey_destroy(key);
    check(ucp_mem_unmap(pair.context, memh), "ucp_mem_unmap");
    free(params.address);
}

static void on_request(ucp_conn_request_h request, void *arg)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = request};

    check(ucp_ep_create(pair.worker, &params, &accepted), "accepting");
}

static void trade_by_listener(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    ucs_sock_addr_t where = {(struct sockaddr *)&address, sizeof(address)};
    ucp_listener_params_t listening = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                     UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                       .sockaddr = where,
                                       .conn_handler = {on_request, NULL}};
    ucp_ep_params_t dialling = {.field_mask =
                                    UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                .sockaddr = where,
                                .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    ucp_ep_h ep;

    check(ucp_listener_create(pair.worker, &listening, &listener), "ucp_listener_create");
    check(ucp_listener_query(listener, &bound), "ucp_listener_query");
    send_note(&pair, &bound.sockaddr, sizeof(address));
    receive_note(&pair, &address, sizeof(address));
    check(ucp_ep_create(pair.worker, &dialling, &ep), "connecting");
    while (accepted == NULL)
        progress(pair.worker);
    trade_tags(ep, 100, 1);
    ucp_listener_destroy(listener);
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .cb = on_message};
    int child_status = 0;

    for (size_t i = 0; i < sizeof(source); i++)
        source[i] = (char)(i * 7 + i / 251);
    pair = start_pair(UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                      UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP);
    check(ucp_worker_set_am_recv_handler(pair.worker, &handler), "setting the handler");
    for (size_t i = 0; i < (*mode != '\0' ? 6 : sizeof(sizes) / sizeof(sizes[0])); i++) {
        if (strcmp(mode, "padded") == 0)
            trade_uninitialised(sizes[i]);
        trade_tags(pair.ep, sizes[i], 1);
        trade_tags(pair.ep, sizes[i], 0);
        trade_stream(sizes[i]);
        trade_active_messages(sizes[i]);
        trade_remote_access(sizes[i], 0);
        trade_remote_access(sizes[i], 1);
    }
    trade_by_listener();
    if (strcmp(mode, "overrun") == 0) {
        am_buffer = calloc(1, 8);
        source[0] = am_buffer[8];
    }
    if (strcmp(mode, "unfinished") != 0)
        return finish_pair(&pair);
    if (pair.is_parent)
        wait(&child_status);
    return child_status != 0;
}

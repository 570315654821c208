/* Listens at a socket address, and sends one client's text back in capitals. */
#include "am.h"

#include <ctype.h>

typedef struct {
    ucp_listener_h listener;
    ucp_conn_request_h client;
} door_t;

static void on_client(ucp_conn_request_h client, void *arg)
{
    door_t *door = arg;

    if (door->client)
        ucp_listener_reject(door->listener, client);
    else
        door->client = client;
}

static void open_door(door_t *door, ucp_worker_h worker, const char *host, const char *port)
{
    struct addrinfo *address = resolve(host, port);
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {address->ai_addr, address->ai_addrlen},
        .conn_handler = {on_client, door},
    };
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    char taken[sizeof("65535")] = "?";

    check(ucp_listener_create(worker, &params, &door->listener), "ucp_listener_create");
    check(ucp_listener_query(door->listener, &bound), "ucp_listener_query");
    getnameinfo((struct sockaddr *)&bound.sockaddr, address->ai_addrlen, NULL, 0, taken,
                sizeof(taken), NI_NUMERICSERV);
    freeaddrinfo(address);
    printf("listening on port %s\n", taken);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    side_t side = {0};
    door_t door = {0};

    if (argc != 3) {
        fprintf(stderr, "usage: %s ADDRESS PORT (0 for any free port)\n", argv[0]);
        return EXIT_FAILURE;
    }
    start_side(&side);
    open_door(&door, side.worker, argv[1], argv[2]);
    while (!door.client)
        progress(side.worker);
    connect_side(&side, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                          .conn_request = door.client});

    receive_text(&side);
    for (size_t i = 0; i < side.length; i++)
        side.text[i] = (char)toupper((unsigned char)side.text[i]);
    send_text(&side, side.text, side.length);

    /* The error handler tells when the client has left. */
    while (side.ep_status == UCS_OK)
        progress(side.worker);
    ucp_listener_destroy(door.listener);
    finish_side(&side);
    return EXIT_SUCCESS;
}

/* Connects to am_server by socket address, sends it a text, and prints the answer. */
#include "am.h"

int main(int argc, char **argv)
{
    side_t side = {0};

    if (argc != 4 || strlen(argv[3]) > TEXT_MAX) {
        fprintf(stderr, "usage: %s ADDRESS PORT TEXT (at most %d bytes)\n", argv[0], TEXT_MAX);
        return EXIT_FAILURE;
    }
    struct addrinfo *server = resolve(argv[1], argv[2]);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .sockaddr = {server->ai_addr, server->ai_addrlen},
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
    };

    start_side(&side);
    connect_side(&side, params);
    freeaddrinfo(server);

    send_text(&side, argv[3], strlen(argv[3]));
    receive_text(&side);
    puts(side.text);
    finish_side(&side);
    return EXIT_SUCCESS;
}

/* What is parsed before any message flows: addresses, keys, hellos and settings. */
#include "fuzz.h"

#include <ucp/rma/rkey.h>
#include <ucp/wireup/address.h>
#include <ucs/config/table.h>
#include <ucs/net/hello.h>

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* An input is a change to a good address or key, whose checks may then be mended to let it further
 * in. */
static size_t change_packed(input_t *input, uint8_t packed[UCP_PACKED_MAX], const void *good)
{
    ucp_packed_header_t *header = (ucp_packed_header_t *)packed;
    uint8_t mend = take_byte(input);
    size_t start = take_byte(input);
    size_t length = ucp_packed_length(good);

    memset(packed, 0, UCP_PACKED_MAX);
    memcpy(packed, good, length);
    for (size_t at = start; at < UCP_PACKED_MAX && input->left > 0; at++) {
        packed[at] ^= take_byte(input);
        length = mend & 1 ? at + 1 : ucs_size_max(length, at + 1);
    }
    if ((mend & 2) && length >= sizeof(*header)) {
        header->length = (uint16_t)length;
        header->length_check = (uint16_t)~length;
        header->checksum = (uint32_t)ucs_checksum(
            &header->max_version, length - offsetof(ucp_packed_header_t, max_version));
    }
    return length;
}

/* Nothing connects: the address could name any host. */
void fuzz_address(input_t *input)
{
    static scene_t scene;
    uint8_t packed[UCP_PACKED_MAX];

    if (scene.worker == NULL)
        scene = open_scene("self,shm,tcp");

    size_t length = change_packed(input, packed, scene.address);
    void *exact = memcpy(malloc(length), packed, length);
    if (ucp_address_check(scene.worker, exact, length) == UCS_OK) {
        require(ucp_packed_length(exact) <= length, "an address within its bytes");
        for (size_t first = 0; first < UCP_MAX_LANES; first++)
            ucp_lane_choose(scene.worker, exact, first, &(uct_peer_t){0}, NULL);
    }
    free(exact);
}

void fuzz_key(input_t *input)
{
    static scene_t scene;
    uint8_t packed[UCP_PACKED_MAX];
    uint64_t value;
    ucp_rkey_h key;

    if (scene.worker == NULL)
        scene = open_scene("posix");
    change_packed(input, packed, scene.key);
    if (ucp_ep_rkey_unpack(scene.ep, packed, &key) != UCS_OK)
        return;

    uint64_t address = key->address + key->length - sizeof(value);
    void *request =
        ucp_get_nbx(scene.ep, &value, sizeof(value), address, key, &(ucp_request_param_t){0});
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(scene.worker);
        ucp_request_free(request);
    }
    require(status != UCS_OK ||
                ucs_range_contains(SCENE_MEMORY, SCENE_MEMORY_SIZE, address, sizeof(value)),
            "no access outside the mapping");
    ucp_rkey_destroy(key);
}

void fuzz_hello(input_t *input)
{
    ucs_status_t status = UCS_INPROGRESS;
    /* The input is read whole or not at all, so the socket must be able to hold its pieces. */
    size_t piece = ucs_size_max((size_t)take_byte(input) + 1, input->left / 64 + 1);
    const uint8_t *start = input->bytes;
    ucs_hello_received_t received;
    char bytes[256];
    int pair[2];

    require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0, "a pair of sockets");
    while (status == UCS_INPROGRESS) {
        size_t length = take(input, bytes, ucs_size_min(piece, sizeof(bytes)));
        require(length > 0 ? write(pair[0], bytes, length) > 0 : shutdown(pair[0], SHUT_WR) == 0,
                "a write");
        status = ucs_hello_receive(pair[1], 0x54574e4c, &received);
    }
    if (status == UCS_OK) {
        require(memcmp(start, "LNWT", 4) == 0 && received.body_length <= UCS_HELLO_MAX_BODY &&
                    memcmp(&received, start, sizeof(received.hello) + received.body_length) == 0,
                "the hello that was sent");
        require(received.wire.version >= ucs_wire_supported.min_version &&
                    received.wire.version <= ucs_wire_supported.max_version &&
                    (received.wire.features & ~ucs_wire_supported.features) == 0,
                "a version and features that this release has");
    }
    close(pair[0]);
    close(pair[1]);
}

/* The input is tried as the value of one setting, and as a file. Nothing is applied. */
void fuzz_settings(input_t *input)
{
    static ucs_settings_t settings;
    size_t index = take_byte(input);
    const char *name = ucs_setting_table[index % ucs_setting_count].name;
    char *value = strndup((const char *)input->bytes, input->left);
    int file = memfd_create("settings", 0);
    char path[32];

    if (index >= 128)
        dprintf(file, "UCX_%s", name);
    require(write(file, input->bytes, input->left) >= 0, "a file");
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
    ucs_settings_read(&settings, index % 2 ? "APP" : NULL, path);
    if (ucs_settings_set(&settings, name, value) == UCS_OK) {
        char *text = strdup(ucs_settings_text(&settings, name));
        require(strlen(text) < UCS_SETTING_MAX, "a value within its field");
        free(text);
    }
    ucs_settings_set(&settings, value, "1");
    close(file);
    free(value);
}

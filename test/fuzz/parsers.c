/* What is parsed before any message flows: addresses, keys, greetings and settings. */
#include "fuzz.h"

#include <ucp/rma/memory.h>
#include <ucs/async/greeter.h>
#include <ucs/config/table.h>

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* An input is a change to a good blob, whose checks may then be mended to let it further in. */
static size_t change_blob(input_t *input, uint8_t blob[UCP_BLOB_MAX], const void *good)
{
    ucp_blob_header_t *header = (ucp_blob_header_t *)blob;
    uint8_t mend = take_byte(input);
    size_t start = take_byte(input);
    size_t length = ucp_blob_length(good);

    memset(blob, 0, UCP_BLOB_MAX);
    memcpy(blob, good, length);
    for (size_t at = start; at < UCP_BLOB_MAX && input->left > 0; at++) {
        blob[at] ^= take_byte(input);
        length = mend & 1 ? at + 1 : ucs_size_max(length, at + 1);
    }
    if ((mend & 2) && length >= sizeof(*header)) {
        header->length = (uint16_t)length;
        header->length_check = (uint16_t)~length;
        header->checksum = (uint32_t)ucs_checksum(header + 1, length - sizeof(*header));
    }
    return length;
}

/* Nothing connects: the address could name any host. */
void fuzz_address(input_t *input)
{
    static scene_t scene;
    uint8_t blob[UCP_BLOB_MAX];

    if (scene.worker == NULL)
        scene = open_scene("self,shm,tcp");

    size_t length = change_blob(input, blob, scene.address);
    void *exact = memcpy(malloc(length), blob, length);
    if (ucp_address_check(scene.worker, exact, length) == UCS_OK) {
        require(ucp_blob_length(exact) <= length, "an address within its bytes");
        for (size_t first = 0; first < UCP_MAX_LANES; first++)
            ucp_lane_choose(scene.worker, exact, first, &(uct_peer_t){0}, NULL);
    }
    free(exact);
}

void fuzz_key(input_t *input)
{
    static scene_t scene;
    uint8_t blob[UCP_BLOB_MAX];
    uint64_t value;
    ucp_rkey_h key;

    if (scene.worker == NULL)
        scene = open_scene("posix");
    change_blob(input, blob, scene.key);
    if (ucp_ep_rkey_unpack(scene.ep, blob, &key) != UCS_OK)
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

void fuzz_greeting(input_t *input)
{
    ucs_greeting_reader_t *reader = calloc(1, sizeof(*reader));
    ucs_status_t status = UCS_INPROGRESS;
    size_t piece = (size_t)take_byte(input) + 1;
    const uint8_t *start = input->bytes;
    char bytes[256];
    int pair[2];

    require(reader != NULL && socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0, "a pair of sockets");
    while (status == UCS_INPROGRESS) {
        size_t length = take(input, bytes, piece);
        require(length > 0 ? write(pair[0], bytes, length) > 0 : shutdown(pair[0], SHUT_WR) == 0,
                "a write");
        status = ucs_greeting_read(reader, pair[1], 0x54574e4c, 1);
    }
    if (status == UCS_OK) {
        require(reader->received == sizeof(reader->header) + reader->header.body_length &&
                    memcmp(start, "LNWT\1", 6) == 0 &&
                    memcmp(reader->body, start + sizeof(reader->header),
                           reader->header.body_length) == 0,
                "the greeting that was sent");
    }
    close(pair[0]);
    close(pair[1]);
    free(reader);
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

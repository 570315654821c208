#include "fuzz.h"

#include <ucp/rma/rkey.h>

#include <stdlib.h>
#include <sys/mman.h>

static const struct {
    const char *name;
    void (*run)(input_t *input);
} targets[] = {{"address", fuzz_address},   {"key", fuzz_key},         {"hello", fuzz_hello},
               {"settings", fuzz_settings}, {"message", fuzz_message}, {"ring", fuzz_ring},
               {"key-file", fuzz_key_file}, {"tls", fuzz_tls},         {"tcp", fuzz_tcp},
               {"resume", fuzz_resume}};

static void (*chosen)(input_t *input);
static ucp_context_h context;
static ucp_mem_h memory;

size_t take(input_t *input, void *to, size_t length)
{
    size_t taken = ucs_size_min(length, input->left);

    memset(to, 0, length);
    memcpy(to, input->bytes, taken);
    input->bytes += taken;
    input->left -= taken;
    return taken;
}

uint8_t take_byte(input_t *input)
{
    uint8_t byte;

    take(input, &byte, 1);
    return byte;
}

void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "expected: %s\n", what);
        abort();
    }
}

static void open_context(const char *transports)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 |
                                             UCP_FEATURE_AM | UCP_FEATURE_STREAM};
    /* At a fixed place that inputs can name, between pages that they must never reach. */
    const ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = mmap((void *)SCENE_MEMORY, SCENE_MEMORY_SIZE, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
        .length = SCENE_MEMORY_SIZE};
    ucp_worker_h keeps_async_thread;

    setenv("UCX_TLS", transports, 1);
    require(mapping.address != MAP_FAILED && ucp_init(&params, NULL, &context) == UCS_OK &&
                ucp_mem_map(context, &mapping, &memory) == UCS_OK &&
                ucp_worker_create(context, &(ucp_worker_params_t){0}, &keeps_async_thread) ==
                    UCS_OK,
            "a context");
}

scene_t open_scene(const char *transports)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_key_header_t key;
    scene_t scene = {0};

    if (context == NULL)
        open_context(transports);
    require(ucp_worker_create(context, &(ucp_worker_params_t){0}, &scene.worker) == UCS_OK &&
                ucp_worker_query(scene.worker, &attr) == UCS_OK,
            "a worker");
    params.address = scene.address = attr.address;
    scene.address_length = attr.address_length;
    require(ucp_ep_create(scene.worker, &params, &scene.ep) == UCS_OK, "an endpoint");
    require(ucp_rkey_pack(context, memory, &scene.key, &scene.key_length) == UCS_OK &&
                ucp_packed_open(scene.key, scene.key_length, UCP_PACKED_RKEY, &key, sizeof(key)) ==
                    UCS_OK,
            "a key");
    scene.region = key.id;
    return scene;
}

void close_scene(scene_t *scene)
{
    ucp_rkey_buffer_release(scene->key);
    ucp_worker_release_address(scene->worker, scene->address);
    ucp_worker_destroy(scene->worker);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *name = getenv("LANEWAY_FUZZ_TARGET");

    for (size_t i = 0; i < ucs_static_array_size(targets) && name != NULL; i++) {
        if (strcmp(targets[i].name, name) == 0)
            chosen = targets[i].run;
    }
    require(chosen != NULL, "the name of a target in LANEWAY_FUZZ_TARGET");
    setenv("UCX_LOG_LEVEL", "fatal", 0);
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("UCX_MAX_UNEXPECTED", "4k", 1);
    ucs_settings_apply(ucs_process_settings());
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    chosen(&(input_t){bytes, length});
    return 0;
}

/* libFuzzer targets, in one program. LANEWAY_FUZZ_TARGET names the one to run. */
#ifndef LANEWAY_TEST_FUZZ_H
#define LANEWAY_TEST_FUZZ_H

#include <ucp/conn/ep.h>

/* The bytes of an input that are not yet used. */
typedef struct {
    const uint8_t *bytes;
    size_t left;
} input_t;

/* Returns how many bytes there were. The rest of `to` is zeroed. */
size_t take(input_t *input, void *to, size_t length);
uint8_t take_byte(input_t *input);

void require(bool condition, const char *what);

/* A worker with an endpoint to itself, through one transport, and memory mapped for it. */
typedef struct {
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucp_address_t *address;
    size_t address_length;
    void *key;
    size_t key_length;
    uint64_t region;
} scene_t;

#define SCENE_MEMORY 0x10000000
#define SCENE_MEMORY_SIZE 4096

/* All scenes of a process share the first one's context. */
scene_t open_scene(const char *transports);
void close_scene(scene_t *scene);

/* parsers.c */
void fuzz_address(input_t *input);
void fuzz_key(input_t *input);
void fuzz_hello(input_t *input);
void fuzz_settings(input_t *input);

/* encryption.c */
void fuzz_key_file(input_t *input);
void fuzz_tls(input_t *input);

/* messages.c */
void fuzz_message(input_t *input);
void fuzz_ring(input_t *input);
void fuzz_tcp(input_t *input);
void fuzz_resume(input_t *input);

#endif

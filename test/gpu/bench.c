/*
 * Times device-to-device messages between two processes on one GPU, beside the vendor's bare copy.
 * For IPC that is a copy within the device; for staging, the slower way between it and pinned
 * memory.
 */
#include "../../examples/pair.h"
#include "app/app.h"

#include <dlfcn.h>
#include <string.h>
#include <time.h>

enum {
    SMALL = 8,
    WINDOW = 4,
    ROUNDS = 9,
    SKIPPED = 77
};

static const gpu_app_t *app;
static int large = 64 << 20;
static int ping_pongs = 200;
static const ucp_request_param_t no_param;

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The first round warms up, and an odd number is left. */
static double median(double times[ROUNDS + 1])
{
    qsort(times + 1, ROUNDS, sizeof(*times), compare);
    return times[1 + ROUNDS / 2];
}

static double time_bare_copy(void *to, const void *from, size_t size)
{
    double times[ROUNDS + 1];

    for (int round = 0; round <= ROUNDS; round++) {
        double start = now();
        for (int i = 0; i < WINDOW; i++)
            app->copy(to, from, size);
        app->synchronize();
        times[round] = (now() - start) / WINDOW;
    }
    return median(times);
}

static void *post(const pair_t *pair, bool sends, void *buffer, size_t size)
{
    return sends ? ucp_tag_send_nbx(pair->ep, buffer, size, 1, &no_param)
                 : ucp_tag_recv_nbx(pair->worker, buffer, size, 1, UINT64_MAX, &no_param);
}

static double time_latency(const pair_t *pair, void *buffer)
{
    double times[ROUNDS + 1];

    for (int round = 0; round <= ROUNDS; round++) {
        double start = now();
        for (int i = 0; i < 2 * ping_pongs; i++)
            check(wait_for(pair->worker, post(pair, i % 2 == pair->is_parent, buffer, SMALL)),
                  "a small message");
        times[round] = (now() - start) / (2 * ping_pongs);
    }
    return median(times);
}

/* The parent receives, and starts each round with a word to the child. */
static double time_stream(const pair_t *pair, void *buffer)
{
    double times[ROUNDS + 1];
    void *requests[WINDOW];

    for (int round = 0; round <= ROUNDS; round++) {
        double start = now();
        check(wait_for(pair->worker, post(pair, pair->is_parent, NULL, 0)), "starting a round");
        for (int i = 0; i < WINDOW; i++)
            requests[i] = post(pair, !pair->is_parent, buffer, large);
        for (int i = 0; i < WINDOW; i++)
            check(wait_for(pair->worker, requests[i]), "a large message");
        times[round] = (now() - start) / WINDOW;
    }
    return median(times);
}

/* Both processes copy at once, one each way. On one GPU, staging cannot be faster than this. */
static double time_bare_copies_both_ways(const pair_t *pair)
{
    void *device = app->allocate(GPU_DEVICE, large);
    void *host = app->allocate(GPU_PINNED, large);
    double times[ROUNDS + 1];

    for (int round = 0; round <= ROUNDS; round++) {
        double start = now();
        check(wait_for(pair->worker, post(pair, pair->is_parent, NULL, 0)), "starting a round");
        for (int i = 0; i < WINDOW; i++)
            app->copy(pair->is_parent ? device : host, pair->is_parent ? host : device, large);
        app->synchronize();
        check(wait_for(pair->worker, post(pair, !pair->is_parent, NULL, 0)), "ending a round");
        times[round] = (now() - start) / WINDOW;
    }
    app->release(GPU_PINNED, host, large);
    app->release(GPU_DEVICE, device, large);
    return median(times);
}

static bool is_double(void)
{
    void *library = dlopen(app->library, RTLD_NOW);
    const char *driver = getenv("ZE_ENABLE_ALT_DRIVERS");

    return dlsym(library, "gpu_double_control") != NULL ||
           (driver != NULL && strstr(driver, "ze_double") != NULL);
}

/* Returns whether the target was met. */
static bool report(bool is_staged, double latency, double stream, double both_ways)
{
    /* A buffer that Laneway has seen would slow the bare copies, since it has SYNC_MEMOPS. */
    void *buffer = app->allocate(GPU_DEVICE, large);
    gpu_kind_t kind = is_staged ? GPU_PINNED : GPU_DEVICE;
    void *other = app->allocate(kind, large);
    double there = time_bare_copy(other, buffer, large);
    double back = time_bare_copy(buffer, other, large);
    double bare = there > back ? there : back;
    double bare_small = time_bare_copy(other, buffer, SMALL);
    double target = is_staged ? 90 : 95;
    app->release(kind, other, large);
    app->release(GPU_DEVICE, buffer, large);

    if (is_double()) {
        printf("this is a double, not hardware, so no speed is shown\n");
        return true;
    }
    printf("%s %s, 8 B:    %8.2f us   bare copy %8.2f us\n", app->name,
           is_staged ? "staged" : "ipc", 1e6 * latency, 1e6 * bare_small);
    printf("%s %s, 64 MiB: %8.2f GB/s bare copy %8.2f GB/s  %.1f%%, target %.0f%%\n", app->name,
           is_staged ? "staged" : "ipc", 1e-9 * large / stream, 1e-9 * large / bare,
           100 * bare / stream, target);
    if (is_staged) {
        printf("%s bare copies, both ways at once: %.2f GB/s each, of which staging has %.1f%%\n",
               app->name, 1e-9 * large / both_ways, 100 * both_ways / stream);
    }
    return 100 * bare / stream >= target;
}

static int measure(bool is_staged)
{
    setenv("UCX_TLS", is_staged ? "shm" : "shm,cuda,rocm,ze", 1);
    pair_t pair = start_pair(UCP_FEATURE_TAG);
    if (app->start() == 0) {
        finish_pair(&pair);
        return SKIPPED;
    }

    /* A double only shows that this program works. */
    if (is_double()) {
        large = 2 << 20;
        ping_pongs = 2;
    }
    app->select(0);
    void *buffer = app->allocate(GPU_DEVICE, large);
    double latency = time_latency(&pair, buffer);
    double stream = time_stream(&pair, buffer);
    double both_ways = is_staged ? time_bare_copies_both_ways(&pair) : 0;
    bool is_met = !pair.is_parent || report(is_staged, latency, stream, both_ways);

    int status = finish_pair(&pair);
    app->release(GPU_DEVICE, buffer, large);
    app->stop();
    return is_met ? status : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s cuda|rocm|ze count|ipc|staged\n", argv[0]);
        return 2;
    }
    if ((app = gpu_app_find(argv[1])) == NULL) {
        printf("this build has no support for '%s'\n", argv[1]);
        return SKIPPED;
    }
    if (strcmp(argv[2], "count") != 0)
        return measure(strcmp(argv[2], "staged") == 0);

    int count = app->start();
    if (count == 0) {
        printf("no GPU of %s was found\n", app->name);
        return SKIPPED;
    }
    printf("%s: %d %s\n", app->name, count, is_double() ? "doubles, not hardware" : "GPUs");
    app->stop();
    return EXIT_SUCCESS;
}

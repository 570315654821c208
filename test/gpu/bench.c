/*
 * Times two processes that share one GPU. It uses only UCP's interface, so it runs on UCX as well.
 * Each figure is a line of its own: "figure", a name and microseconds, between tabs.
 *
 *   bare      the vendor's own copies, on memory that no communication library has seen
 *   messages  tagged, of several sizes; "handles" gives each call a memory handle
 *   batch     2,048 blocks in runs of 8, by get and by put, as an inference server moves its cache
 */
#include "../../examples/pair.h"
#include "app/app.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum {
    SMALL = 8,
    LONGEST_PING_PONG = 256 << 10,
    WINDOW = 4,
    ROUNDS = 9,
    BLOCKS = 2048,
    RUN = 8,
    SKIPPED = 77
};

/* What a timed round works on. */
typedef struct {
    pair_t pair;
    char *buffer;
    char *other;
    size_t size;
    ucp_request_param_t param;
    uint64_t remote;
    ucp_rkey_h rkey;
    bool writes;
} job_t;

static const gpu_app_t *app;
static bool is_double;
static size_t large = 64 << 20;
static int ping_pongs = 100;

/* Between the two processes of the bare ping-pong. */
static struct {
    atomic_int turn;
    char bytes[SMALL];
} * mailbox;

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

/* Reports the median of the rounds after the first. A round returns how many things it has done. */
static void measure(job_t *job, const char *name, int (*round)(job_t *job))
{
    double times[ROUNDS + 1];

    for (int i = 0; i <= ROUNDS; i++) {
        barrier(&job->pair);
        double start = now();
        int count = round(job);
        times[i] = (now() - start) / count;
    }
    barrier(&job->pair);
    qsort(times + 1, ROUNDS, sizeof(*times), compare);
    if (job->pair.is_parent && is_double)
        printf("figure\t%s %zu\t-\n", name, job->size); /* a double's speed means nothing */
    else if (job->pair.is_parent)
        printf("figure\t%s %zu\t%.2f\n", name, job->size, 1e6 * times[1 + ROUNDS / 2]);
    fflush(stdout);
}

/* Gives the buffer bytes of one value, or checks that it has them. */
static void fill(const job_t *job, int value, bool only_checks)
{
    char *bytes = malloc(job->size);

    check(bytes != NULL ? UCS_OK : UCS_ERR_NO_MEMORY, "allocating");
    memset(bytes, only_checks ? 0 : value, job->size);
    app->copy(only_checks ? bytes : job->buffer, only_checks ? job->buffer : bytes, job->size);
    app->synchronize();
    check(bytes[0] == value && memcmp(bytes, bytes + 1, job->size - 1) == 0 ? UCS_OK
                                                                            : UCS_ERR_IO_ERROR,
          "checking what has arrived");
    free(bytes);
}

/* Bare copies */

static int copy_window(void *to, const void *from, size_t size)
{
    for (int i = 0; i < WINDOW; i++)
        app->copy(to, from, size);
    app->synchronize();
    return WINDOW;
}

static int copy_alone(job_t *job)
{
    return job->pair.is_parent ? copy_window(job->other, job->buffer, job->size) : 1;
}

/* As a batch is timed: one at a time. */
static int copy_once(job_t *job)
{
    if (job->pair.is_parent) {
        app->copy(job->other, job->buffer, job->size);
        app->synchronize();
    }
    return 1;
}

/* Staging between two processes loads one GPU's bus both ways, and cannot be faster than this. */
static int copy_both_ways(job_t *job)
{
    bool is_parent = job->pair.is_parent;
    int count = copy_window(is_parent ? job->buffer : job->other,
                            is_parent ? job->other : job->buffer, job->size);

    barrier(&job->pair);
    return count;
}

/* The least that a staged message takes: a copy in each of two processes, which take turns. */
static int ping_pong_bare(job_t *job)
{
    static int turn;

    for (int i = 0; i < 2 * ping_pongs; i++) {
        turn++;
        if (i % 2 != job->pair.is_parent) {
            app->copy(job->other, job->buffer, SMALL);
            memcpy(mailbox->bytes, job->other, SMALL);
            mailbox->turn = turn;
            continue;
        }
        while (mailbox->turn < turn)
            sched_yield();
        memcpy(job->other, mailbox->bytes, SMALL);
        app->copy(job->buffer, job->other, SMALL);
        app->synchronize();
    }
    return 2 * ping_pongs;
}

static void time_bare(job_t *job)
{
    job->other = app->allocate(GPU_DEVICE, large);
    measure(job, "copy", copy_alone);
    job->size = large / 2;
    measure(job, "single copy", copy_once);
    app->release(GPU_DEVICE, job->other, large);

    job->other = app->allocate(GPU_PINNED, large);
    job->size = large;
    measure(job, "to host", copy_alone);
    measure(job, "both ways", copy_both_ways);
    job->size = SMALL;
    measure(job, "message", ping_pong_bare);
    app->release(GPU_PINNED, job->other, large);
}

/* Messages */

static void *post(const job_t *job, bool sends)
{
    return sends ? ucp_tag_send_nbx(job->pair.ep, job->buffer, job->size, 1, &job->param)
                 : ucp_tag_recv_nbx(job->pair.worker, job->buffer, job->size, 1, UINT64_MAX,
                                    &job->param);
}

/* The child sends first, here and in a stream. */
static int ping_pong(job_t *job)
{
    for (int i = 0; i < 2 * ping_pongs; i++)
        check(wait_for(job->pair.worker, post(job, i % 2 == job->pair.is_parent)), "a message");
    return 2 * ping_pongs;
}

static int stream(job_t *job)
{
    void *requests[WINDOW];

    for (int i = 0; i < WINDOW; i++)
        requests[i] = post(job, !job->pair.is_parent);
    for (int i = 0; i < WINDOW; i++)
        check(wait_for(job->pair.worker, requests[i]), "a message");
    return WINDOW;
}

static void time_messages(job_t *job)
{
    const size_t sizes[] = {SMALL,      1 << 10, 8 << 10, 32 << 10, LONGEST_PING_PONG,
                            large / 16, large};

    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
        job->size = sizes[i];
        fill(job, job->pair.is_parent ? 0 : 1 + (int)i, false);
        measure(job, "message", job->size <= LONGEST_PING_PONG ? ping_pong : stream);
        fill(job, 1 + (int)i, true);
    }
}

/* Batches */

static int move_batch(job_t *job)
{
    const ucp_request_param_t plain = {0};
    size_t block = job->size / BLOCKS;

    for (size_t i = 0; i < BLOCKS && job->pair.is_parent; i++) {
        size_t at = (i / RUN * 37 % (BLOCKS / RUN) * RUN + i % RUN) * block;
        void *request = job->writes ? ucp_put_nbx(job->pair.ep, job->buffer + at, block,
                                                  job->remote + at, job->rkey, &job->param)
                                    : ucp_get_nbx(job->pair.ep, job->buffer + at, block,
                                                  job->remote + at, job->rkey, &job->param);
        if (UCS_PTR_IS_PTR(request))
            ucp_request_free(request);
        else
            check(UCS_PTR_STATUS(request), "posting a block");
    }
    if (job->pair.is_parent)
        check(wait_for(job->pair.worker, ucp_ep_flush_nbx(job->pair.ep, &plain)), "a batch");
    return 1;
}

static void time_batches(job_t *job)
{
    char key[NOTE_MAX];
    void *packed;
    size_t length;

    check(ucp_rkey_pack(job->pair.context, job->param.memh, &packed, &length), "ucp_rkey_pack");
    send_note(&job->pair, packed, length);
    ucp_rkey_buffer_release(packed);
    receive_note(&job->pair, key, sizeof(key));
    send_note(&job->pair, &job->buffer, sizeof(job->buffer));
    receive_note(&job->pair, &job->remote, sizeof(job->remote));
    check(ucp_ep_rkey_unpack(job->pair.ep, key, &job->rkey), "ucp_ep_rkey_unpack");

    job->param.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
    job->size = large / 2;
    for (int writes = 0; writes < 2; writes++) {
        job->writes = writes;
        fill(job, job->pair.is_parent == writes ? 1 + writes : 0, false);
        measure(job, writes ? "put batch" : "get batch", move_batch);
        fill(job, 1 + writes, true);
    }
    ucp_rkey_destroy(job->rkey);
}

/* The whole */

static int start_gpu(void)
{
    const char *driver = getenv("ZE_ENABLE_ALT_DRIVERS");
    int count = app->start();

    is_double = count > 0 && (dlsym(dlopen(app->library, RTLD_NOW), "gpu_double_control") != NULL ||
                              (driver != NULL && strstr(driver, "ze_double") != NULL));
    return count;
}

/* UCX wants a CUDA context before it makes a worker. */
static void prepare(void)
{
    if (start_gpu() == 0)
        exit(SKIPPED);
    app->select(0);
    /* A double only shows that this program works. */
    if (is_double) {
        large = 1 << 20;
        ping_pongs = 1;
    }
}

static int run(void (*time)(job_t *job), gpu_kind_t kind, bool has_handles)
{
    mailbox =
        mmap(NULL, sizeof(*mailbox), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    check(mailbox != MAP_FAILED ? UCS_OK : UCS_ERR_NO_MEMORY, "mapping a page");

    job_t job = {.pair = start_prepared_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA, prepare)};
    job.size = large;
    job.buffer = app->allocate(kind, large);
    if (has_handles) {
        const ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                        UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                          .address = job.buffer,
                                          .length = large};
        check(ucp_mem_map(job.pair.context, &map, &job.param.memh), "ucp_mem_map");
        job.param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
    }
    time(&job);
    barrier(&job.pair);
    if (has_handles)
        check(ucp_mem_unmap(job.pair.context, job.param.memh), "ucp_mem_unmap");

    int status = finish_pair(&job.pair);
    app->release(kind, job.buffer, large);
    app->stop();
    return status;
}

static int count_gpus(void)
{
    int count = start_gpu();

    if (count == 0) {
        printf("no GPU of %s was found\n", app->name);
        return SKIPPED;
    }
    printf("%s: %d %s\n", app->name, count, is_double ? "doubles, not hardware" : "GPUs");
    app->stop();
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    const char *mode = argc > 2 ? argv[2] : "";
    const char *memory = argc > 3 ? argv[3] : "device";
    gpu_kind_t kind = strcmp(memory, "vmm") == 0      ? GPU_VMM
                      : strcmp(memory, "pool") == 0   ? GPU_POOL_SHAREABLE
                      : strcmp(memory, "pinned") == 0 ? GPU_PINNED
                                                      : GPU_DEVICE;

    if (argc > 2 && (app = gpu_app_find(argv[1])) == NULL) {
        printf("this build has no support for '%s'\n", argv[1]);
        return SKIPPED;
    }
    if (strcmp(mode, "count") == 0)
        return count_gpus();
    if (strcmp(mode, "bare") == 0)
        return run(time_bare, GPU_DEVICE, false);
    if (strcmp(mode, "messages") == 0 || strcmp(mode, "handles") == 0)
        return run(time_messages, kind, strcmp(mode, "handles") == 0);
    if (strcmp(mode, "batch") == 0)
        return run(time_batches, kind, true);
    fprintf(stderr,
            "usage: %s cuda|rocm|ze count|bare|messages|handles|batch [device|vmm|pool|pinned]\n",
            argv[0]);
    return 2;
}

/* The twin of PingPong.java, which describes the arguments and the output. */
#include <ucp/api/ucp.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    ROUND_TRIPS = 20000,
    LARGE = 1 << 20,
    WINDOW = 16,
    WINDOWS = 32,
    MAX_ROUNDS = 1000,
    MAX_ADDRESS = 4096
};

static const ucp_request_param_t no_options;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static void *buffer;
static int rank;

static void require(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "ping_pong: cannot %s\n", what);
        exit(1);
    }
}

static double nanoseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static void connect_through(const char *folder)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    char draft[PATH_MAX], path[PATH_MAX], address[MAX_ADDRESS];
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = (ucp_address_t *)address,
    };

    require(ucp_worker_query(worker, &attr) == UCS_OK, "get the address");
    snprintf(draft, sizeof(draft), "%s/%d.new", folder, rank);
    snprintf(path, sizeof(path), "%s/%d", folder, rank);
    FILE *file = fopen(draft, "w");
    require(file != NULL && fwrite(attr.address, attr.address_length, 1, file) == 1 &&
                fclose(file) == 0 && rename(draft, path) == 0,
            "write the address");
    ucp_worker_release_address(worker, attr.address);

    snprintf(path, sizeof(path), "%s/%d", folder, 1 - rank);
    while ((file = fopen(path, "r")) == NULL) {
        usleep(10000);
    }
    require(fread(address, 1, sizeof(address), file) > 0 && fclose(file) == 0, "read the address");
    require(ucp_ep_create(worker, &params, &endpoint) == UCS_OK, "connect");
}

static void set_up(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t worker_params = {0};
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = LARGE,
        .flags = UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_context_h context;
    ucp_mem_h memory;

    require(ucp_init(&params, NULL, &context) == UCS_OK &&
                ucp_worker_create(context, &worker_params, &worker) == UCS_OK &&
                ucp_mem_map(context, &map, &memory) == UCS_OK &&
                ucp_mem_query(memory, &attr) == UCS_OK,
            "start");
    buffer = memset(attr.address, 0, LARGE);
}

static void *post_send(size_t size)
{
    return ucp_tag_send_nbx(endpoint, buffer, size, 0, &no_options);
}

static void *post_receive(size_t size)
{
    return ucp_tag_recv_nbx(worker, buffer, size, 0, (ucp_tag_t)-1, &no_options);
}

static void finish(void *request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (status == UCS_INPROGRESS) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            ucp_worker_progress(worker);
        }
        ucp_request_free(request);
    }
    require(status == UCS_OK, "finish an operation");
}

static void round_trip(void)
{
    finish(rank == 0 ? post_send(8) : post_receive(8));
    finish(rank == 0 ? post_receive(8) : post_send(8));
}

static void window(void)
{
    void *requests[WINDOW];

    for (int i = 0; i < WINDOW; i++) {
        requests[i] = rank == 0 ? post_send(LARGE) : post_receive(LARGE);
    }
    for (int i = 0; i < WINDOW; i++) {
        finish(requests[i]);
    }
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double late_median(double *values, size_t count)
{
    size_t half = count / 2;

    qsort(values + half, count - half, sizeof(*values), compare);
    return values[half + (count - half) / 2];
}

int main(int argc, char **argv)
{
    static double latency[MAX_ROUNDS], bandwidth[MAX_ROUNDS];

    require(argc == 4, "run without RANK FOLDER ROUNDS");
    size_t rounds = strtoul(argv[3], NULL, 10);
    require(rounds >= 1 && rounds <= MAX_ROUNDS, "run fewer than 1 or more than 1000 rounds");
    rank = strcmp(argv[1], "0") != 0;
    set_up();
    connect_through(argv[2]);
    for (size_t round = 0; round < rounds; round++) {
        double start = nanoseconds();
        for (int trip = 0; trip < ROUND_TRIPS; trip++) {
            round_trip();
        }
        double middle = nanoseconds();
        for (int i = 0; i < WINDOWS; i++) {
            window();
        }
        round_trip();
        latency[round] = (middle - start) / 1e3 / ROUND_TRIPS / 2;
        bandwidth[round] = (double)LARGE * WINDOW * WINDOWS / (nanoseconds() - middle);
    }
    if (rank == 0) {
        printf("%f %f\n", late_median(latency, rounds), late_median(bandwidth, rounds));
    }
    return 0;
}

#include <ucs/stats/counters.h>

#include <ucs/config/settings.h>
#include <ucs/log/log.h>
#include <ucs/sys/fd.h>

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NAME(constant, name) [constant] = (name),

const char *const ucs_counter_names[UCS_COUNTER_LAST] = {UCS_COUNTERS(NAME)};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t open_sets = {&open_sets, &open_sets};
static _Atomic uint64_t shared[UCS_COUNTER_LAST];

/* A process that never had a worker, such as a launcher or a forked helper, writes no report. */
static atomic_bool has_report;

void ucs_counters_open(ucs_counters_t *counters)
{
    memset(counters->values, 0, sizeof(counters->values));
    pthread_mutex_lock(&lock);
    ucs_list_append(&open_sets, &counters->link);
    pthread_mutex_unlock(&lock);
    has_report = true;
}

void ucs_counters_close(ucs_counters_t *counters)
{
    pthread_mutex_lock(&lock);
    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        shared[i] += counters->values[i];
    ucs_list_remove(&counters->link);
    pthread_mutex_unlock(&lock);
}

void ucs_count_shared(ucs_counter_t counter, uint64_t amount)
{
    atomic_fetch_add_explicit(&shared[counter], amount, memory_order_relaxed);
}

static uint64_t total(int counter)
{
    pthread_mutex_lock(&lock);
    uint64_t sum = shared[counter];
    ucs_list_for_each (set, &open_sets, ucs_counters_t, link)
        sum += __atomic_load_n(&set->values[counter], __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
    return sum;
}

uint64_t ucs_counter_read(const char *name)
{
    for (int i = 0; i < UCS_COUNTER_LAST; i++) {
        if (strcmp(name, ucs_counter_names[i]) == 0)
            return total(i);
    }
    return 0;
}

uint64_t ucs_counters_total(void)
{
    uint64_t sum = 0;

    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        sum += total(i);
    return sum;
}

static void write_report(FILE *file, bool json)
{
    if (json)
        fprintf(file, "{\"pid\": %d, \"counters\": {", (int)getpid());
    for (int i = 0; i < UCS_COUNTER_LAST; i++) {
        if (json)
            fprintf(file, "%s\"%s\": %" PRIu64, i > 0 ? ", " : "", ucs_counter_names[i], total(i));
        else
            fprintf(file, "%s %" PRIu64 "\n", ucs_counter_names[i], total(i));
    }
    if (json)
        fputs("}}\n", file);
}

__attribute__((destructor)) static void report_at_exit(void)
{
    if (!has_report || ucs_process_settings()->stats_dest.path[0] == '\0')
        return;

    const ucs_destination_t *destination = &ucs_process_settings()->stats_dest;
    int fd = ucs_output_open(destination->path, false);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (file != NULL)
        write_report(file, destination->json);
    if (file == NULL || fclose(file) != 0)
        ucs_log(UCS_LOG_LEVEL_WARN, "cannot write the counters to %s: %s; check UCX_STATS_DEST",
                destination->path, ucs_errno_text(errno));
}

static void start_afresh_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    ucs_list_init(&open_sets);
    for (int i = 0; i < UCS_COUNTER_LAST; i++)
        shared[i] = 0;
    has_report = false;
}

UCS_RUN_IN_FORKED_CHILD(start_afresh_in_child)

/*
 * Chooses this process's role, and walks the batch lines and sizes.
 * ucx_perftest uses only the public UCP interface, so that it also builds against UCX.
 */
#include "fail.h"
#include "link.h"
#include "output.h"
#include "run.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_CASES = 100000
};

typedef struct {
    perf_options_t options;
    perf_batch_t batches[PERF_MAX_BATCH_FILES];
    size_t line_combinations;
} plan_t;

/* Copies parameters to or from the wire, whose words are big-endian. */
static void convert_params(void *to, const void *from)
{
    for (size_t i = 0; i < sizeof(perf_params_t) / sizeof(uint64_t); i++) {
        ((uint64_t *)to)[i] = htobe64(((const uint64_t *)from)[i]);
    }
}

static void run_case(const perf_options_t *options, const perf_case_t *test_case)
{
    perf_params_t wire;

    perf_set_location(NULL, 0);
    convert_params(&wire, &test_case->params);
    perf_link_send(PERF_FRAME_PARAMS, &wire, sizeof(wire));
    perf_output_begin(test_case);
    perf_run(&test_case->params, true, options->loopback);
}

/* A dry run only checks, so that a mistake in the last line stops the program at once. */
static void walk_cases(const plan_t *plan, bool is_dry_run)
{
    const perf_options_t *options = &plan->options;
    bool in_sweep = options->sweep_factor != 0;

    for (size_t combination = 0; combination < plan->line_combinations; combination++) {
        perf_case_t test_case = {.params = options->params};
        size_t period = plan->line_combinations;
        uint64_t size = options->sweep_min;

        for (unsigned file = 0; file < options->batch_count; file++) {
            const perf_batch_t *batch = &plan->batches[file];
            const perf_batch_line_t *line;

            period /= batch->count;
            line = &batch->lines[combination / period % batch->count];
            perf_set_location(options->batch_files[file], line->number);
            perf_parse_batch_line(line, &test_case.params);
            test_case.names[file] = line->words[0];
        }
        if (in_sweep && test_case.params.entry_count != 0) {
            perf_fail("both -s and --sweep give the size: drop one");
        }
        do {
            perf_case_t sized = test_case;

            if (in_sweep) {
                sized.params.entries[sized.params.entry_count++] = size;
            }
            perf_params_complete(&sized.params, in_sweep);
            if (!is_dry_run) {
                run_case(options, &sized);
            }
            size = size == 0 ? 1 : size * options->sweep_factor;
        } while (in_sweep && size <= options->sweep_max);
    }
    perf_set_location(NULL, 0);
}

static void make_plan(plan_t *plan)
{
    plan->line_combinations = 1;
    for (unsigned file = 0; file < plan->options.batch_count; file++) {
        plan->batches[file] = perf_batch_read(plan->options.batch_files[file]);
        plan->line_combinations *= plan->batches[file].count;
        if (plan->line_combinations > MAX_CASES) {
            perf_fail("the batch files make more than %d tests: split them", MAX_CASES);
        }
    }
    walk_cases(plan, true);
}

/* The client's options win, but a server that was told of another test is somebody's mistake. */
static void check_agreement(const perf_params_t *ours, const perf_params_t *theirs)
{
    if (ours->test != PERF_UNSET && ours->test != theirs->test) {
        perf_fail("the sides do not match: the server has -t %s and the client -t %s; the server "
                  "needs no -t",
                  perf_test(ours->test)->name, perf_test(theirs->test)->name);
    }
    if (ours->entry_count != 0 && perf_message_size(ours) != perf_message_size(theirs)) {
        perf_fail("the sides do not match: the server has -s %" PRIu64 " and the client -s %" PRIu64
                  "; the server needs no -s",
                  perf_message_size(ours), perf_message_size(theirs));
    }
}

static void serve(const perf_options_t *options, int fd)
{
    perf_params_t params;
    void *wire;
    size_t length;

    perf_link_open(fd);
    for (bool first = true; (wire = perf_link_receive(PERF_FRAME_PARAMS, &length)); first = false) {
        if (length != sizeof(params)) {
            perf_fail("the client's parameters are malformed: use the same release on both sides");
        }
        convert_params(&params, wire);
        free(wire);
        perf_params_check(&params);
        if (options->batch_count == 0) {
            check_agreement(&options->params, &params);
        }
        if (first && !options->spawn) {
            perf_output_describe(&params, false);
        }
        perf_run(&params, false, true);
    }
    perf_link_close();
}

static void pin(const unsigned *cpus, unsigned count)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    for (unsigned i = 0; i < count; i++) {
        CPU_SET(cpus[i], &set);
    }
    if (count != 0 && sched_setaffinity(0, sizeof(set), &set) != 0) {
        perf_fail("cannot run on CPU %u: %m; choose others with -c", cpus[0]);
    }
}

/* Returns the client's end. The child reports its errors through the client. */
static int spawn_server(const perf_options_t *options, pid_t *child)
{
    unsigned half = options->cpu_count / 2;
    int ends[2];

    /* The child inherits its half, so that a failure to pin is shown here. */
    pin(options->cpus + half, options->cpu_count - half);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0 || (*child = fork()) < 0) {
        perf_fail("cannot start the server: %m");
    }
    close(ends[*child == 0 ? 0 : 1]);
    if (*child == 0) {
        perf_set_quiet();
        serve(options, ends[1]);
        exit(0);
    }
    pin(options->cpus, half);
    return ends[0];
}

/* The finished results stay readable, and the peer ends with the same reason. */
static void on_failure(const char *message)
{
    perf_output_close();
    perf_link_send(PERF_FRAME_ERROR, message, strlen(message));
}

int main(int argc, char **argv)
{
    static plan_t plan;
    const perf_options_t *options = &plan.options;
    pid_t child = 0;
    int status = 0;

    perf_set_failure_hook(on_failure);
    perf_parse_command_line(argc, argv, &plan.options);
    if (!options->spawn) {
        pin(options->cpus, options->cpu_count);
    }
    if (options->server == NULL && !options->loopback && !options->spawn) {
        serve(options, perf_link_accept(options));
        return 0;
    }
    make_plan(&plan);
    if (!options->loopback) {
        perf_link_open(options->spawn ? spawn_server(options, &child) : perf_link_connect(options));
    }
    perf_output_open(options);
    walk_cases(&plan, false);
    perf_output_close();
    if (!options->loopback) {
        perf_link_close();
    }
    if (child != 0 && (waitpid(child, &status, 0) < 0 || status != 0)) {
        perf_fail("the server failed as it ended");
    }
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perf_fail("cannot write the results");
    }
    return 0;
}

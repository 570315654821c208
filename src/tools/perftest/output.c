/* Tables and CSV in UCX's layout, which scripts parse, and JSON. */
#include "output.h"

#include "../json.h"
#include "fail.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    AVERAGE,
    OVERALL
}; /* since the last line of progress, and since the start */
enum {
    LABEL_SIZE = 256,
    MAX_TRANSPORTS = 16
};

typedef struct {
    uint64_t iterations;
    double percentile_us;
    double time_us[2];
    double bandwidth[2]; /* 2^20 bytes a second */
    double rate[2];
} figures_t;

static const struct {
    double rank;
    const char *name;
} ranks[] = {{50, "p50"}, {90, "p90"}, {99, "p99"}, {99.9, "p99.9"}, {100, "max"}};
static const size_t rank_count = sizeof(ranks) / sizeof(ranks[0]);

static const char rule[] = "+--------------+--------------+----------+---------+---------+"
                           "----------+----------+-----------+-----------+";
static const char wide_rule[] = "+--------------+--------------+------------------------------+"
                                "---------------------+-----------------------+";

static const perf_options_t *options; /* NULL on the server */
static const perf_case_t *current;
static bool has_heading, has_result;

static bool is_sweep(void)
{
    return options->sweep_factor != 0;
}

/* A sweep's sizes are lines of one table, each without progress. */
static bool shows_stages(void)
{
    return options->format == PERF_TABLE && !options->final_only && !is_sweep();
}

static void clear_status_line(void)
{
    if (!shows_stages() && isatty(STDERR_FILENO)) {
        fputs("\r\033[K", stderr);
    }
}

void perf_output_open(const perf_options_t *chosen)
{
    options = chosen;
    if (options->separators && options->format == PERF_TABLE) {
        setlocale(LC_NUMERIC, "");
    }
    if (options->format == PERF_JSON) {
        fputs("{\"results\": [", stdout);
    }
}

/* Also after a failure, so that the finished results stay readable. */
void perf_output_close(void)
{
    static bool closed;

    flockfile(stdout);
    if (options != NULL && !closed) {
        clear_status_line();
        fputs(options->format == PERF_JSON ? "\n]}\n" : "", stdout);
    }
    closed = true;
    fflush(stdout);
    funlockfile(stdout);
}

static void print_fact(const char *name, const char *value)
{
    printf("| %-13s %-*s |\n", name, strlen(name) > 13 ? 103 - (int)strlen(name) : 90, value);
}

static void print_number_fact(const char *name, uint64_t value)
{
    char text[24];

    snprintf(text, sizeof(text), "%" PRIu64, value);
    print_fact(name, text);
}

static void print_box_rule(void)
{
    char dashes[sizeof(rule) - 2] = "";

    printf("+%s+\n", (char *)memset(dashes, '-', sizeof(dashes) - 1));
}

void perf_output_describe(const perf_params_t *params, bool table_follows)
{
    const perf_test_t *test = perf_test(params->test);

    print_box_rule();
    print_fact("API:", "protocol layer");
    print_fact("Test:", test->description);
    print_fact("Data layout:", "(automatic)");
    print_fact("Send memory:", ucs_memory_type_names[params->memory_type[PERF_SEND]]);
    print_fact("Recv memory:", ucs_memory_type_names[params->memory_type[PERF_RECV]]);
    print_number_fact("Message size:", perf_message_size(params));
    print_number_fact("Window size:", params->window);
    if (test->operation == PERF_AM) {
        print_number_fact("AM header size:", params->header_size);
    }
    if (!table_follows) {
        print_box_rule();
    }
    fflush(stdout);
}

/* A leading apostrophe keeps a spreadsheet from taking a name for a formula. */
static void print_csv_text(const char *text)
{
    bool is_formula = *text != '\0' && strchr("=+-@\t\r", *text) != NULL;
    bool quoted = strpbrk(text, ",\"\r\n") != NULL;

    printf("%s%s", quoted ? "\"" : "", is_formula ? "'" : "");
    for (; *text != '\0'; text++) {
        if (*text == '"') {
            putchar('"');
        }
        putchar(*text);
    }
    fputs(quoted ? "\"" : "", stdout);
}

static void print_csv_heading(void)
{
    for (unsigned file = 0; file < options->batch_count; file++) {
        print_csv_text(basename(options->batch_files[file]));
        putchar(',');
    }
    printf(
        "%siterations,%.1f_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr",
        is_sweep() ? "size," : "", options->percentile);
    for (size_t i = 0; options->percentiles && i < rank_count; i++) {
        printf(",%s_lat", ranks[i].name);
    }
    puts(options->extra_info ? ",transports" : "");
}

static void print_table_heading(const perf_params_t *params)
{
    const char *first = is_sweep() ? "Size " : shows_stages() ? "Stage" : " Test";

    if (options->loopback && options->batch_count == 0 && !is_sweep()) {
        perf_output_describe(params, true);
    }
    puts(wide_rule);
    printf("|              |              |       %8s (usec)        |   bandwidth (MB/s)  |"
           "  message rate (msg/s) |\n%s\n",
           options->batch_count != 0 ? "overhead" : perf_test(params->test)->time_heading, rule);
    printf("|    %s     | # iterations | %4.1f%%ile | average | overall |  average |  overall |"
           "  average  |  overall  |\n%s\n",
           first, options->percentile, rule);
}

/* The names of the batch lines and the sweep's size, joined by slashes. */
static void make_label(char label[LABEL_SIZE])
{
    size_t length = 0;

    label[0] = '\0';
    for (unsigned file = 0; file < options->batch_count; file++, length = strlen(label)) {
        snprintf(label + length, LABEL_SIZE - length, "%s%s", file != 0 ? "/" : "",
                 current->names[file]);
    }
    if (is_sweep()) {
        snprintf(label + length, LABEL_SIZE - length, "%s%" PRIu64, length != 0 ? "/" : "",
                 perf_message_size(&current->params));
    }
    for (; *label != '\0'; label++) {
        *label = (unsigned char)*label < ' ' ? '?' : *label;
    }
}

void perf_output_begin(const perf_case_t *test_case)
{
    char label[LABEL_SIZE];

    current = test_case;
    if (!has_heading && options->format == PERF_CSV) {
        print_csv_heading();
    } else if (!has_heading && options->format == PERF_TABLE) {
        print_table_heading(&test_case->params);
    }
    has_heading = true;
    make_label(label);
    if (shows_stages() && options->batch_count != 0) {
        printf("+%s%s\n", label, strlen(label) + 2 < strlen(rule) ? rule + 1 + strlen(label) : "+");
    }
    fflush(stdout);
}

static figures_t figures_of(const perf_thread_t *thread)
{
    const perf_stats_t *stats = &thread->stats;
    uint64_t counts[2] = {stats->iterations - stats->reported_iterations, stats->iterations};
    uint64_t ticks[2] = {stats->last_tick - stats->reported_tick,
                         stats->last_tick - stats->start_tick};
    figures_t figures = {.iterations = stats->iterations,
                         .percentile_us = perf_stats_percentile(stats, options->percentile) * 1e6};

    for (int span = AVERAGE; span <= OVERALL; span++) {
        double seconds = (double)ticks[span] * stats->tick_seconds;

        figures.rate[span] = (double)(counts[span] * stats->messages_each) / seconds;
        figures.time_us[span] = 1e6 / figures.rate[span];
        figures.bandwidth[span] = figures.rate[span] * (double)thread->run->size / (1 << 20);
    }
    return figures;
}

/* Rates add up over threads, and times are their mean. */
static figures_t combine_threads(const perf_run_t *run, perf_stats_t *all)
{
    double count = (double)run->params->threads;
    figures_t sum = {.iterations = run->params->iterations};

    for (unsigned i = 0; i < run->params->threads; i++) {
        const perf_stats_t *stats = &run->threads[i].stats;
        figures_t figures = figures_of(&run->threads[i]);

        for (int span = AVERAGE; span <= OVERALL; span++) {
            sum.time_us[span] += figures.time_us[span] / count;
            sum.bandwidth[span] += figures.bandwidth[span];
            sum.rate[span] += figures.rate[span];
        }
        for (size_t bucket = 0; bucket < PERF_BUCKETS; bucket++) {
            all->buckets[bucket] += stats->buckets[bucket];
        }
        all->iterations += stats->iterations;
        all->tick_seconds += stats->tick_seconds / count;
        all->messages_each = stats->messages_each;
    }
    sum.percentile_us = perf_stats_percentile(all, options->percentile) * 1e6;
    return sum;
}

static void print_table_figures(const char *label, const figures_t *figures)
{
    printf("%-10s%'18" PRIu64 " %'10.3f %'9.3f %'9.3f %'11.2f %'10.2f %'11.0f %'11.0f", label,
           figures->iterations, figures->percentile_us, figures->time_us[AVERAGE],
           figures->time_us[OVERALL], figures->bandwidth[AVERAGE], figures->bandwidth[OVERALL],
           figures->rate[AVERAGE], figures->rate[OVERALL]);
}

void perf_output_progress(const perf_thread_t *thread)
{
    figures_t figures = figures_of(thread);
    char label[LABEL_SIZE];

    flockfile(stdout);
    if (shows_stages()) {
        snprintf(label, sizeof(label), "[thread %u]", thread->index);
        print_table_figures(label, &figures);
        putchar('\n');
        fflush(stdout);
    } else if (thread->index == 0 && isatty(STDERR_FILENO)) {
        make_label(label);
        fprintf(stderr, "\r\033[K%s %s %" PRIu64 "%%", thread->run->test->name, label,
                100 * figures.iterations / thread->run->params->iterations);
    }
    funlockfile(stdout);
}

static void name_transports(ucp_ep_h ep, char text[LABEL_SIZE])
{
    ucp_transport_entry_t entries[MAX_TRANSPORTS];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {entries, MAX_TRANSPORTS, sizeof(entries[0])}};

    text[0] = '\0';
    perf_require(ucp_ep_query(ep, &attr), "ucp_ep_query");
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        size_t length = strlen(text);

        snprintf(text + length, LABEL_SIZE - length, "%s%s/%s", i != 0 ? " " : "",
                 entries[i].transport_name, entries[i].device_name);
    }
}

static void print_table_result(const perf_run_t *run, const figures_t *figures,
                               const perf_stats_t *all, const char *transports)
{
    char label[LABEL_SIZE] = "Final:";

    if (!shows_stages()) {
        make_label(label);
    }
    if (run->params->threads > 1) {
        printf("%-10s%'18" PRIu64 " %'29.3f %'22.2f %'23.0f", label, figures->iterations,
               figures->time_us[OVERALL], figures->bandwidth[OVERALL], figures->rate[OVERALL]);
    } else {
        print_table_figures(label, figures);
    }
    printf(options->extra_info ? "  %s\n" : "\n", transports);
    for (size_t i = 0; options->percentiles && i < rank_count; i++) {
        printf("%s%s %.3f%s", i == 0 ? "    usec: " : "", ranks[i].name,
               perf_stats_percentile(all, ranks[i].rank) * 1e6, i + 1 < rank_count ? ", " : "\n");
    }
}

static void print_csv_result(const perf_run_t *run, const figures_t *figures,
                             const perf_stats_t *all, const char *transports)
{
    for (unsigned file = 0; file < options->batch_count; file++) {
        print_csv_text(current->names[file]);
        putchar(',');
    }
    if (is_sweep()) {
        printf("%zu,", run->size);
    }
    printf("%" PRIu64 ",%.3f,%.3f,%.3f,%.2f,%.2f,%.0f,%.0f", figures->iterations,
           figures->percentile_us, figures->time_us[AVERAGE], figures->time_us[OVERALL],
           figures->bandwidth[AVERAGE], figures->bandwidth[OVERALL], figures->rate[AVERAGE],
           figures->rate[OVERALL]);
    for (size_t i = 0; options->percentiles && i < rank_count; i++) {
        printf(",%.3f", perf_stats_percentile(all, ranks[i].rank) * 1e6);
    }
    if (options->extra_info) {
        putchar(',');
        print_csv_text(transports);
    }
    putchar('\n');
}

static void print_json_result(const perf_run_t *run, const figures_t *figures,
                              const perf_stats_t *all, const char *transports)
{
    const perf_params_t *params = run->params;

    printf("%s\n  {\"names\": [", has_result ? "," : "");
    for (unsigned file = 0; file < options->batch_count; file++) {
        fputs(file != 0 ? ", " : "", stdout);
        tools_print_json_string(current->names[file]);
    }
    printf("], \"test\": \"%s\", \"size\": %zu, \"iterations\": %" PRIu64 ", \"window\": %" PRIu64
           ", \"threads\": %" PRIu64 ", \"send_memory\": \"%s\", \"recv_memory\": \"%s\""
           ", \"verified\": %s, \"transports\": ",
           run->test->name, run->size, params->iterations, params->window, params->threads,
           ucs_memory_type_names[params->memory_type[PERF_SEND]],
           ucs_memory_type_names[params->memory_type[PERF_RECV]],
           (params->flags & PERF_VERIFY) ? "true" : "false");
    tools_print_json_string(transports);
    printf(", \"bytes_per_second\": %.0f, \"messages_per_second\": %.3f"
           ", \"latency_us\": {\"mean\": %.4f",
           figures->bandwidth[OVERALL] * (1 << 20), figures->rate[OVERALL],
           figures->time_us[OVERALL]);
    for (size_t i = 0; i < rank_count; i++) {
        printf(", \"%s\": %.4f", ranks[i].name, perf_stats_percentile(all, ranks[i].rank) * 1e6);
    }
    fputs("}}", stdout);
}

void perf_output_result(const perf_run_t *run)
{
    perf_stats_t *all = perf_allocate(1, sizeof(*all));
    figures_t figures = combine_threads(run, all);
    char transports[LABEL_SIZE] = "";

    if (options->extra_info || options->format == PERF_JSON) {
        name_transports(run->threads[0].ep, transports);
    }
    flockfile(stdout);
    clear_status_line();
    if (options->format == PERF_JSON) {
        print_json_result(run, &figures, all, transports);
    } else if (options->format == PERF_CSV) {
        print_csv_result(run, &figures, all, transports);
    } else {
        print_table_result(run, &figures, all, transports);
    }
    has_result = true;
    fflush(stdout);
    funlockfile(stdout);
    free(all);
}

/* The text of --help. */
#ifndef PERFTEST_HELP_H
#define PERFTEST_HELP_H

void perf_print_help(void);

#endif

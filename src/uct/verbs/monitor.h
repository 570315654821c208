/*
 * Learns from userfaultfd which of the process's addresses have lost their pages, however that was
 * asked for. It records them as numbered changes, which each reader follows at its own pace.
 */
#ifndef UCT_VERBS_MONITOR_H
#define UCT_VERBS_MONITOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uintptr_t start;
    uintptr_t end;
} verbs_range_t;

/* Whether every later change to the range will be recorded. Starts the monitor on first use. */
bool verbs_monitor_watch(const void *address, size_t length);

/* Whether every change that has taken effect is recorded. Waits a moment for one under way. */
bool verbs_monitor_settle(void);

uint64_t verbs_monitor_change_count(void);

/* Gives the range of a change, by its number. False for one that is too old to be remembered. */
bool verbs_monitor_change(uint64_t number, verbs_range_t *range);

#endif

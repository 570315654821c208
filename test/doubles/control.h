/*
 * Steers a GPU double from a test. Each double exports `gpu_double_control`. docs/gpu.md lists the
 * modes, the counts and the variables that set them from outside.
 */
#ifndef GPU_DOUBLE_CONTROL_H_
#define GPU_DOUBLE_CONTROL_H_

#include <stdbool.h>

#define GPU_DOUBLE_FOREVER (-1L)

typedef struct gpu_double_control {
    void (*set_mode)(const char *mode, bool is_on);

    /* Lets `skip` calls pass and fails the next `times`. "copy" fails copies after submission. */
    void (*fail)(const char *call, long skip, long times);
    void (*fail_randomly)(const char *call, unsigned per_thousand);

    /* How often a function was called, without any _v2, or a count such as "live.imports". */
    long (*count)(const char *name);
    void (*reset_count)(const char *name);
} gpu_double_control_t;

#endif

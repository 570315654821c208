/* UCX's spellings of enum values. A binary may copy a table at load, so its size is fixed too. */
#include <compat/compat.h>
#include <ucs/type/thread_mode.h>

const char *ucs_async_mode_names[UCS_ASYNC_MODE_LAST + 1] = {"signal", "thread_spinlock",
                                                             "thread_mutex", "poll"};

const char *ucs_log_level_names[UCS_LOG_LEVEL_PRINT + 1] = {
    "FATAL", "ERROR", "WARN",  "DIAG", "INFO", "DEBUG", "TRACE",
    "REQ",   "DATA",  "ASYNC", "FUNC", "POLL", NULL,    "PRINT"};

const char *ucs_profile_mode_names[] = {"accum", "log", NULL};

const char *ucs_thread_mode_names[UCS_THREAD_MODE_LAST] = {"single", "serialized", "multi"};

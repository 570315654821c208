/* The working functions and data that stock binaries import beside UCP, nearly all for UCX 1.22's
 * ucx_perftest. Those binaries fix the signatures and layouts. Laneway itself uses none of this,
 * and the header is not installed. */
#ifndef COMPAT_COMPAT_H
#define COMPAT_COMPAT_H

#include <ucs/debug/log_def.h>
#include <ucs/type/status.h>

#include <pthread.h>
#include <sched.h>

BEGIN_C_DECLS

/* clock.c */

/* Callers read the clock inline. On x86 this says which: UCS_YES the time-stamp counter, UCS_NO
 * gettimeofday, and UCS_TRY that ucs_x86_init_tsc_freq has yet to choose. */
extern volatile ucs_ternary_auto_value_t ucs_arch_x86_enable_rdtsc;
void ucs_x86_init_tsc_freq(void);
double ucs_get_cpu_clocks_per_sec(void);

/* components.c */

ucs_status_t uct_query_components(void ***components_p, unsigned *count_p);
void uct_release_component_list(void **components);

/* device.c */

ucs_status_t ucp_device_local_mem_list_create(const void *params, void **list_p);
ucs_status_t ucp_device_remote_mem_list_create(const void *params, void **list_p);
void ucp_device_mem_list_release(void *list);

/* log.c */

/* Callers compare against the level before they log, and read nothing else. */
typedef struct {
    ucs_log_component_config_t log;
    char unused[416];
} ucs_global_opts_t;

extern ucs_global_opts_t ucs_global_opts;
/* The caller's own assertion has failed: prints the message and aborts. */
UCS_F_NORETURN void ucs_fatal_error_format(const char *file, unsigned line, const char *function,
                                           const char *format, ...) UCS_F_PRINTF(4, 5);

/* names.c */

extern const char *ucs_log_level_names[];
extern const char *ucs_profile_mode_names[];

/* socket.c */

/* Closes *fd_p unless it is -1, and sets it to -1. */
void ucs_close_fd(int *fd_p);
ucs_status_t ucs_socket_setopt(int fd, int level, int name, const void *value, socklen_t length);
ucs_status_t ucs_sock_port_from_string(const char *text, uint16_t *port);
/* Takes "1.2.3.4", "1.2.3.4:5", "::1", "[::1]" or "[::1]:5". */
ucs_status_t ucs_sock_ipportstr_to_sockaddr(const char *text, uint16_t default_port,
                                            struct sockaddr_storage *address);
ucs_status_t ucs_sockaddr_sizeof(const struct sockaddr *address, size_t *size_p);
const char *ucs_sockaddr_str(const struct sockaddr *address, char *text, size_t size);

/* string.c. Every result ends with a zero; the _zero forms also clear the rest of the buffer. */

void ucs_snprintf_safe(char *text, size_t size, const char *format, ...) UCS_F_PRINTF(3, 4);
void ucs_snprintf_zero(char *text, size_t size, const char *format, ...) UCS_F_PRINTF(3, 4);
char *ucs_strncpy_safe(char *text, const char *source, size_t size);
void ucs_strncpy_zero(char *text, const char *source, size_t size);

/* Callers set it up inline: all zero to grow on the heap, or fixed over their own storage. */
typedef struct {
    char *text;
    size_t length;
    size_t capacity : sizeof(size_t) * 8 - 1;
    size_t is_fixed : 1;
} ucs_string_buffer_t;

/* Drops what does not fit. */
void ucs_string_buffer_appendf(ucs_string_buffer_t *buffer, const char *format, ...)
    UCS_F_PRINTF(2, 3);
const char *ucs_string_buffer_cstr(const ucs_string_buffer_t *buffer);
void ucs_string_buffer_cleanup(ucs_string_buffer_t *buffer);

/* system.c */

void *ucs_malloc(size_t size, const char *purpose);
void ucs_free(void *memory);
size_t ucs_get_page_size(void);
long ucs_sys_get_num_cpus(void);
/* Of the calling thread. They return 0, or -1 with errno set. */
int ucs_sys_getaffinity(cpu_set_t *cpus);
int ucs_sys_setaffinity(cpu_set_t *cpus);
uint64_t ucs_generate_uuid(uint64_t seed);
/* Equal within a host, and different between hosts. */
uint64_t ucs_get_system_id(void);
/* Both of UCX's kinds of lock start with this one. */
void ucs_spinlock_destroy(pthread_spinlock_t *lock);
void ucs_recursive_spinlock_destroy(pthread_spinlock_t *lock);
/* Loads nothing: UCX's plug-ins are built on its internals. */
void ucs_load_modules(const char *framework, const char *modules, void *once, unsigned flags);
/* Defaults for tables of callbacks. */
void ucs_empty_function(void);
ucs_status_t ucs_empty_function_return_success(void);

END_C_DECLS

#endif

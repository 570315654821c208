/* Loadable modules: liblaneway_NAME.so, in UCX_MODULE_DIR or in laneway/ beside libucs. */
#ifndef UCS_SYS_MODULE_H
#define UCS_SYS_MODULE_H

#include <ucs/sys/compiler_def.h>

#include <limits.h>
#include <stdbool.h>

BEGIN_C_DECLS

/* The name of a transport from outside the tree follows this in its module's. */
#define UCS_TRANSPORT_MODULE_PREFIX "tl_"

typedef char ucs_module_name_t[16];

/* Writes libucs's folder and `rest` to `path`, and returns that; or NULL if it is unknown. */
const char *ucs_beside_library(const char *rest, char path[PATH_MAX]);

/*
 * Loads a module for the life of the process and returns one of its symbols. On failure it returns
 * NULL and, unless `why` is NULL, writes the cause there.
 */
const void *ucs_module_load(const char *name, const char *symbol, char *why, size_t why_size);

/* Takes the value of UCX_MODULE_DIR, so it can be asked while the settings are being read. */
bool ucs_module_is_installed(const char *name, const char *module_dir);

/*
 * Lists at most `most` installed modules whose names have a prefix, sorted and without it, and
 * returns how many. It warns of each that does not fit, calling it `what`.
 */
size_t ucs_module_names(const char *prefix, const char *what, ucs_module_name_t *names,
                        size_t most);

END_C_DECLS

#endif

#ifndef UCT_DEVICE_MODULE_H
#define UCT_DEVICE_MODULE_H

#include <uct/device/domain.h>

/* The module of the domain NAME is md_NAME. */
#define UCT_DOMAIN_MODULE_PREFIX "md_"

/* Loads and checks the table of `domain->name`. Failure is recorded with uct_md_fail. */
ucs_status_t uct_domain_load(uct_domain_t *domain);

#endif

/*
 * Small copies by the CPU, through a mapping of device memory. Those take well under the several
 * microseconds of a call to the driver. One cache of mappings serves the process, on any thread.
 */
#ifndef UCT_DEVICE_CPU_COPY_H
#define UCT_DEVICE_CPU_COPY_H

#include <uct/device/domain.h>

BEGIN_C_DECLS

void uct_cpu_mappings_open(void);

/* Closes the mappings of a range. */
void uct_cpu_mappings_close(uint64_t address, uint64_t length);

/* Copies between `device`, in `memory`, and `host`. False if the device has to. */
bool uct_cpu_copy(const uct_memory_t *memory, uct_md_direction_t direction, void *device,
                  void *host, size_t length);

END_C_DECLS

#endif

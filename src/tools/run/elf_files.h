#ifndef TOOLS_RUN_ELF_FILES_H
#define TOOLS_RUN_ELF_FILES_H

#include <limits.h>
#include <stdbool.h>

/*
 * needed.c. Calls take() with each library that opening `file` would load, as far as run paths and
 * LD_LIBRARY_PATH lead. The needs of one that is taken are not followed. A file that cannot be read
 * is passed over, for the loader to report.
 */
void elf_visit_needed(const char *file, bool (*take)(const char *name));

/* alias.c. Writes a library that has nothing but a soname and a NULL-ended list of needs. */
bool elf_write_alias(int fd, const char *soname, const char *const *needed);

#endif

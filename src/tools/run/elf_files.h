#ifndef TOOLS_RUN_ELF_FILES_H
#define TOOLS_RUN_ELF_FILES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

/*
 * Is asked about a library by its name alone, with no strings, and then with the names of its
 * symbols once its file is found. Returns whether it has taken the library out of the loader's way.
 */
typedef bool (*elf_take_t)(const char *name, const char *strings, size_t strings_size);

/*
 * needed.c. Calls take() with each library that opening `file` would load, as far as run paths and
 * LD_LIBRARY_PATH lead. The needs of one that is taken are not followed. A file that cannot be read
 * is passed over, for the loader to report.
 */
void elf_visit_needed(const char *file, elf_take_t take);

/* alias.c. Writes a library that has nothing but a soname and a NULL-ended list of needs. */
bool elf_write_alias(int fd, const char *soname, const char *const *needed);

#endif

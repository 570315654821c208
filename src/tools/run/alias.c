/* The smallest library that the loader takes: it gives other libraries one more name. */
#include "elf_files.h"

#include <link.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_NEEDED = 4
};

typedef struct {
    Elf64_Ehdr header;
    Elf64_Phdr segments[3];
    Elf64_Dyn dynamic[MAX_NEEDED + 6];
    Elf64_Sym null_symbol;
    char strings[1 + MAX_NEEDED * (NAME_MAX + 1) + PATH_MAX];
} alias_t;

/* The linker's name for this library's own header, which is right for this machine. */
extern const Elf64_Ehdr __ehdr_start __attribute__((visibility("hidden")));

/* Returns the string's offset. */
static size_t add_string(alias_t *alias, size_t *used, const char *text, size_t limit)
{
    size_t start = *used;
    size_t length = strnlen(text, limit);

    memcpy(alias->strings + start, text, length);
    *used += length + 1;
    return start;
}

static Elf64_Phdr segment(Elf64_Word type, size_t offset, size_t size, size_t alignment)
{
    return (Elf64_Phdr){type, PF_R | PF_W, offset, offset, offset, size, size, alignment};
}

bool elf_write_alias(int fd, const char *soname, const char *const *needed)
{
    alias_t alias = {
        .header = __ehdr_start,
        .segments = {segment(PT_LOAD, 0, sizeof(alias), (size_t)getpagesize()),
                     segment(PT_DYNAMIC, offsetof(alias_t, dynamic), sizeof(alias.dynamic), 8),
                     /* Without this, the loader would make the stacks executable. */
                     segment(PT_GNU_STACK, 0, 0, 16)}};
    Elf64_Dyn *entry = alias.dynamic;
    size_t used = 1;

    alias.header.e_entry = alias.header.e_shoff = 0;
    alias.header.e_shnum = alias.header.e_shstrndx = 0;
    alias.header.e_phoff = offsetof(alias_t, segments);
    alias.header.e_phnum = sizeof(alias.segments) / sizeof(alias.segments[0]);

    for (int i = 0; i < MAX_NEEDED && needed[i] != NULL; i++)
        *entry++ = (Elf64_Dyn){DT_NEEDED, {add_string(&alias, &used, needed[i], NAME_MAX)}};
    *entry++ = (Elf64_Dyn){DT_SONAME, {add_string(&alias, &used, soname, PATH_MAX - 1)}};
    *entry++ = (Elf64_Dyn){DT_STRTAB, {offsetof(alias_t, strings)}};
    *entry++ = (Elf64_Dyn){DT_STRSZ, {used}};
    *entry++ = (Elf64_Dyn){DT_SYMTAB, {offsetof(alias_t, null_symbol)}};
    *entry = (Elf64_Dyn){DT_SYMENT, {sizeof(Elf64_Sym)}};
    return write(fd, &alias, sizeof(alias)) == sizeof(alias);
}

/* Follows what a library needs before the loader does. This is in every process of a job, so it
 * reads the few fields itself rather than bring libelf along. */
#include "elf_files.h"

#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Of one dlopen. Libraries past these limits are not looked into. */
enum {
    MAX_FILES = 256,
    MAX_DEPTH = 16
};

typedef struct {
    elf_take_t take;
    unsigned depth;
    unsigned file_count;
    ino_t files[MAX_FILES];
} walk_t;

typedef struct library {
    const struct library *needed_by;
    const char *path;
    const char *bytes;
    size_t size;
    const Elf64_Dyn *dynamic;
    size_t dynamic_count;
    const char *strings;
    size_t strings_size;
} library_t;

static bool visit_file(walk_t *walk, const char *name, const char *path,
                       const library_t *needed_by);

/* NULL unless the file holds all of the range. */
static const void *bytes_at(const library_t *library, uint64_t offset, uint64_t length,
                            size_t alignment)
{
    return offset <= library->size && length <= library->size - offset && offset % alignment == 0
               ? library->bytes + offset
               : NULL;
}

/* The value of the first dynamic entry with a tag, or 0. */
static uint64_t value_of(const library_t *library, int64_t tag)
{
    for (size_t i = 0; i < library->dynamic_count && library->dynamic[i].d_tag != DT_NULL; i++) {
        if (library->dynamic[i].d_tag == tag)
            return library->dynamic[i].d_un.d_val;
    }
    return 0;
}

static const char *string_at(const library_t *library, uint64_t offset)
{
    return offset < library->strings_size ? library->strings + offset : "";
}

static bool find_tables(library_t *library)
{
    const Elf64_Ehdr *header = bytes_at(library, 0, sizeof(*header), 8);

    if (header == NULL || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 ||
        header->e_ident[EI_CLASS] != ELFCLASS64)
        return false;

    const Elf64_Phdr *segments =
        bytes_at(library, header->e_phoff, header->e_phnum * sizeof(*segments), 8);
    for (unsigned i = 0; segments != NULL && i < header->e_phnum; i++) {
        if (segments[i].p_type != PT_DYNAMIC)
            continue;
        library->dynamic = bytes_at(library, segments[i].p_offset, segments[i].p_filesz, 8);
        library->dynamic_count = library->dynamic ? segments[i].p_filesz / sizeof(Elf64_Dyn) : 0;
    }

    uint64_t address = value_of(library, DT_STRTAB);
    library->strings_size = value_of(library, DT_STRSZ);
    for (unsigned i = 0; segments != NULL && i < header->e_phnum; i++) {
        uint64_t within = address - segments[i].p_vaddr;

        if (segments[i].p_type == PT_LOAD && within < segments[i].p_filesz)
            library->strings =
                bytes_at(library, segments[i].p_offset + within, library->strings_size, 1);
    }
    return library->strings != NULL && library->strings_size > 0 &&
           library->strings[library->strings_size - 1] == '\0';
}

/* Tries each folder of a list, in which $ORIGIN is the folder of the file `owner`. */
static bool visit_in(walk_t *walk, const char *folders, const char *owner, const char *name,
                     const library_t *needed_by)
{
    bool is_found = false;

    while (folders != NULL && *folders != '\0' && !is_found) {
        const char *end = strchrnul(folders, ':');
        int origin = strncmp(folders, "$ORIGIN", 7) == 0     ? 7
                     : strncmp(folders, "${ORIGIN}", 9) == 0 ? 9
                                                             : 0;
        char *path;

        if (asprintf(&path, "%.*s%.*s/%s", origin > 0 ? (int)(basename(owner) - owner) : 0, owner,
                     (int)(end - folders) - origin, folders + origin, name) < 0)
            return false;
        is_found = visit_file(walk, name, path, needed_by);
        free(path);
        folders = end + (*end == ':');
    }
    return is_found;
}

static int has_name(struct dl_phdr_info *loaded, size_t size, void *name)
{
    return strcmp(basename(loaded->dlpi_name), name) == 0;
}

/* Searches in the loader's order. The system's folders are left out, since they hold no wheels. */
static void visit_name(walk_t *walk, const char *name, const library_t *needed_by)
{
    if (strchr(name, '/') != NULL) {
        visit_file(walk, name, name, needed_by);
        return;
    }
    if (dl_iterate_phdr(has_name, (void *)name) != 0 || walk->take(name, NULL, 0))
        return;
    for (const library_t *user = needed_by; user != NULL; user = user->needed_by) {
        if (visit_in(walk, string_at(user, value_of(user, DT_RPATH)), user->path, name, needed_by))
            return;
    }
    if (!visit_in(walk, getenv("LD_LIBRARY_PATH"), "", name, needed_by) && needed_by != NULL)
        visit_in(walk, string_at(needed_by, value_of(needed_by, DT_RUNPATH)), needed_by->path, name,
                 needed_by);
}

static bool is_new(walk_t *walk, ino_t file)
{
    for (unsigned i = 0; i < walk->file_count; i++) {
        if (walk->files[i] == file)
            return false;
    }
    if (walk->file_count == MAX_FILES || walk->depth == MAX_DEPTH)
        return false;
    walk->files[walk->file_count++] = file;
    return true;
}

/* Returns whether the file exists. */
static bool visit_file(walk_t *walk, const char *name, const char *path, const library_t *needed_by)
{
    library_t library = {.needed_by = needed_by, .path = path, .bytes = MAP_FAILED};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat file;

    if (fd < 0)
        return false;
    if (fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && is_new(walk, file.st_ino)) {
        library.size = (size_t)file.st_size;
        library.bytes = mmap(NULL, library.size, PROT_READ, MAP_PRIVATE, fd, 0);
    }
    close(fd);
    if (library.bytes == MAP_FAILED)
        return true;

    bool is_followed =
        find_tables(&library) && !walk->take(name, library.strings, library.strings_size);
    size_t count = is_followed ? library.dynamic_count : 0;
    walk->depth++;
    for (size_t i = 0; i < count && library.dynamic[i].d_tag != DT_NULL; i++) {
        if (library.dynamic[i].d_tag == DT_NEEDED)
            visit_name(walk, string_at(&library, library.dynamic[i].d_un.d_val), &library);
    }
    walk->depth--;
    munmap((void *)library.bytes, library.size);
    return true;
}

void elf_visit_needed(const char *file, elf_take_t take)
{
    visit_name(&(walk_t){.take = take}, file, NULL);
}

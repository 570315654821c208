/* open_library FILE SYMBOL [deep]: prints which library gives FILE that symbol, or the error. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *library = dlopen(argv[1], RTLD_NOW | (argc > 3 ? RTLD_DEEPBIND : 0));
    void *symbol = library != NULL ? dlsym(library, argv[2]) : NULL;
    Dl_info found;

    if (symbol == NULL || dladdr(symbol, &found) == 0)
        return puts(dlerror()) > 0;
    return puts(found.dli_fname) < 0;
}

/* All of libgdrapi.so.2: a need for the CUDA double, where dlsym then finds gdrcopy.c's functions.
 */
void *gdr_open(void);

void *(*const gdr_double_needs)(void) = gdr_open;

/* A set of CPU numbers that needs no _GNU_SOURCE. Numbers out of range are never members. */
#ifndef UCS_TYPE_CPU_SET_H
#define UCS_TYPE_CPU_SET_H

#include <stddef.h>
#include <stdint.h>

typedef unsigned long ucs_cpu_mask_t;

#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (sizeof(ucs_cpu_mask_t) * 8)
/* The word that holds a CPU, and its bit in that word. */
#define UCS_CPUELT(cpu) ((cpu) / UCS_NCPUBITS)
#define UCS_CPUMASK(cpu) (1ul << (cpu) % UCS_NCPUBITS)

typedef struct {
    ucs_cpu_mask_t ucs_bits[UCS_CPU_SETSIZE / UCS_NCPUBITS];
} ucs_cpu_set_t;

static inline void ucs_cpu_set_clear(ucs_cpu_set_t *set)
{
    size_t word;

    for (word = 0; word < UCS_CPUELT(UCS_CPU_SETSIZE); word++)
        set->ucs_bits[word] = 0;
}

static inline void ucs_cpu_set_assign(ucs_cpu_set_t *set, size_t cpu, int member)
{
    if (cpu >= UCS_CPU_SETSIZE)
        return;
    if (member)
        set->ucs_bits[UCS_CPUELT(cpu)] |= UCS_CPUMASK(cpu);
    else
        set->ucs_bits[UCS_CPUELT(cpu)] &= ~UCS_CPUMASK(cpu);
}

#define UCS_CPU_ZERO(set) ucs_cpu_set_clear(set)
#define UCS_CPU_SET(cpu, set) ucs_cpu_set_assign(set, cpu, 1)
#define UCS_CPU_CLR(cpu, set) ucs_cpu_set_assign(set, cpu, 0)

static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    size_t index = (size_t)cpu;

    return index < UCS_CPU_SETSIZE && (set->ucs_bits[UCS_CPUELT(index)] & UCS_CPUMASK(index));
}

/* The lowest member, or 0 for an empty set. */
static inline int ucs_cpu_set_find_lcs(const ucs_cpu_set_t *set)
{
    int cpu = 0;

    while (cpu < UCS_CPU_SETSIZE && !ucs_cpu_is_set(cpu, set))
        cpu++;
    return cpu % UCS_CPU_SETSIZE;
}

static inline int ucs_cpu_set_is_empty(const ucs_cpu_set_t *set)
{
    return !ucs_cpu_is_set(ucs_cpu_set_find_lcs(set), set);
}

#endif

/* Prints what the macros that take arguments, and the inline functions, compute. The output must be
 * the same with Laneway's headers and with UCX's. */
#include <ucp/api/ucp.h>

#include <string.h>

#define SHOW(expression)                                                           \
    printf("%s = %llx, size %zu\n", #expression, (unsigned long long)(expression), \
           sizeof(__typeof__(expression)))

static void show_bits(void)
{
    for (unsigned bit = 0; bit < 64; bit++) {
        SHOW(UCS_BIT(bit));
        SHOW(UCS_MASK(bit + 1));
    }
    SHOW(UCS_MASK(0));
    SHOW(UCP_VERSION(1 + 1, 5 + 4));
    SHOW(ucp_dt_make_contig(0));
    SHOW(ucp_dt_make_contig(1 | 1 << 30));
    SHOW(ucp_dt_make_iov());
    SHOW(ucp_dt_make_sgl());
}

static void show_statuses(void)
{
    for (int code = UCS_ERR_LAST - 2; code <= UCS_INPROGRESS + 2; code++) {
        SHOW(UCS_STATUS_IS_ERR(code));
        SHOW(UCS_IS_LINK_ERROR(code));
        SHOW(UCS_IS_ENDPOINT_ERROR(code));
        SHOW(UCS_STATUS_PTR(code));
        SHOW(UCS_PTR_IS_ERR(UCS_STATUS_PTR(code)));
        SHOW(UCS_PTR_IS_PTR(UCS_STATUS_PTR(code)));
        SHOW(UCS_PTR_RAW_STATUS(UCS_STATUS_PTR(code)));
        SHOW(UCS_PTR_STATUS(UCS_STATUS_PTR(code)));
    }
}

static void show_cpu_set(const ucs_cpu_set_t *set)
{
    for (size_t word = 0; word < ucs_static_array_size(set->ucs_bits); word++)
        printf("%lx ", set->ucs_bits[word]);
    SHOW(ucs_cpu_set_is_empty(set));
    SHOW(ucs_cpu_set_find_lcs(set));
}

static void show_cpu_sets(void)
{
    const int cpus[] = {1024, 1023, 64, 63, 1, 0};
    ucs_cpu_set_t set;

    memset(&set, 0xff, sizeof(set));
    UCS_CPU_ZERO(&set);
    for (size_t i = 0; i < ucs_static_array_size(cpus); i++) {
        SHOW(UCS_CPUELT(cpus[i]));
        SHOW(UCS_CPUMASK(cpus[i]));
        SHOW(ucs_cpu_is_set(cpus[i], &set));
        UCS_CPU_SET(cpus[i], &set);
        SHOW(ucs_cpu_is_set(cpus[i], &set));
        show_cpu_set(&set);
    }
    for (size_t i = 0; i < ucs_static_array_size(cpus); i++) {
        UCS_CPU_CLR(cpus[i], &set);
        show_cpu_set(&set);
    }
}

static void show_the_rest(void)
{
    ucp_dt_iov_t iov = {0};
    ucs_memory_type_t type;

    ucs_memory_type_for_each(type) SHOW(type);
    for (ucs_ternary_auto_value_t choice = UCS_NO; choice < UCS_TERNARY_LAST; choice++) {
        SHOW(ucs_ternary_auto_value_is_yes_or_try(choice));
        SHOW(ucs_ternary_auto_value_is_yes_or_no(choice));
    }
    SHOW(ucs_offsetof(ucp_dt_iov_t, length));
    SHOW(UCS_PTR_BYTE_DIFF(&iov.length, ucs_container_of(&iov.length, ucp_dt_iov_t, length)));
    SHOW(UCS_PTR_BYTE_DIFF(&iov, UCS_PTR_BYTE_OFFSET(&iov, -3)));
}

int main(void)
{
    show_bits();
    show_statuses();
    show_cpu_sets();
    show_the_rest();
    return 0;
}

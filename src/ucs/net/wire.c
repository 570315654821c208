#include <ucs/net/wire.h>

#include <ucs/sys/arith.h>

#include <stdio.h>

ucs_wire_range_t ucs_wire_supported = {3, 3, UCS_WIRE_FEATURES};

bool ucs_wire_agree(const ucs_wire_range_t *theirs, ucs_wire_t *shared)
{
    const ucs_wire_range_t *ours = &ucs_wire_supported;

    shared->version = (uint16_t)ucs_size_min(ours->max_version, theirs->max_version);
    shared->features = ours->features & theirs->features;
    return shared->version >= ucs_size_max(ours->min_version, theirs->min_version);
}

ucs_wire_text_t ucs_wire_mismatch(const ucs_wire_range_t *theirs)
{
    const ucs_wire_range_t *ours = &ucs_wire_supported;
    ucs_wire_text_t result;

    snprintf(result.text, sizeof(result.text),
             "the peer speaks wire versions %u to %u, and this process %u to %u; upgrade Laneway "
             "%s",
             theirs->min_version, theirs->max_version, ours->min_version, ours->max_version,
             theirs->max_version < ours->min_version ? "there" : "here");
    return result;
}

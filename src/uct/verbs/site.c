/*
 * Sites: their packed form, and what two addresses say about reaching each other.
 *
 * A packed site is two bytes of flags, three of its number, the LID on InfiniBand, and the GID less
 * a well-known prefix. So a port takes 9 bytes on IPv4, and 15 in InfiniBand's default subnet.
 */
#include <uct/verbs/port.h>

#include <string.h>

#define HEAD_SIZE 5

enum {
    NETWORK_MASK = 15, /* these two are of the first byte, and the rest of the second */
    MTU_SHIFT = 4,
    NEEDS_GRH = 1 << 4,
    BY_CM = 1 << 5,
    PREFIX_SHIFT = 6
};

static const struct {
    size_t length;
    uint8_t bytes[12];
} prefixes[] = {{12, {[10] = 0xff, 0xff}}, {8, {0xfe, 0x80}}, {0, {0}}};

const char *verbs_network_name(unsigned network)
{
    static const char *const names[VERBS_NETWORK_KINDS] = {
        "InfiniBand",      "iWARP",          "RoCE v1", "RoCE v2 on link-local IPv6",
        "RoCE v2 on IPv6", "RoCE v2 on IPv4"};

    return network < VERBS_NETWORK_KINDS ? names[network] : "an unknown network";
}

size_t verbs_site_pack(const verbs_site_t *site, uint8_t bytes[VERBS_MAX_PACKED_SITE])
{
    const verbs_place_t *place = &site->place;
    size_t size = HEAD_SIZE;
    unsigned prefix = 0;

    while (memcmp(place->gid, prefixes[prefix].bytes, prefixes[prefix].length) != 0)
        prefix++;
    bytes[0] = (uint8_t)(place->network | site->mtu << MTU_SHIFT);
    bytes[1] = (uint8_t)(site->port | (place->needs_grh ? NEEDS_GRH : 0) |
                         (site->by_cm ? BY_CM : 0) | prefix << PREFIX_SHIFT);
    for (unsigned i = 0; i < 3; i++)
        bytes[2 + i] = (uint8_t)(site->number >> 8 * i);
    if (place->network == VERBS_INFINIBAND) {
        memcpy(bytes + size, &place->lid, sizeof(place->lid));
        size += sizeof(place->lid);
    }

    size_t known = prefixes[prefix].length;
    memcpy(bytes + size, place->gid + known, sizeof(place->gid) - known);
    return size + sizeof(place->gid) - known;
}

size_t verbs_site_unpack(const uint8_t *bytes, size_t length, verbs_site_t *site)
{
    if (length < HEAD_SIZE || bytes[1] >> PREFIX_SHIFT >= (int)ucs_static_array_size(prefixes))
        return 0;

    verbs_place_t *place = &site->place;
    unsigned prefix = bytes[1] >> PREFIX_SHIFT;
    size_t known = prefixes[prefix].length;
    size_t lid_size = (bytes[0] & NETWORK_MASK) == VERBS_INFINIBAND ? sizeof(place->lid) : 0;
    size_t size = HEAD_SIZE + lid_size + sizeof(place->gid) - known;
    if (length < size)
        return 0;

    *site = (verbs_site_t){
        .place = {.network = bytes[0] & NETWORK_MASK, .needs_grh = (bytes[1] & NEEDS_GRH) != 0},
        .number = bytes[2] | bytes[3] << 8 | (uint32_t)bytes[4] << 16,
        .port = bytes[1] % VERBS_MAX_PORTS,
        .by_cm = (bytes[1] & BY_CM) != 0,
        .mtu = bytes[0] >> MTU_SHIFT};
    memcpy(&place->lid, bytes + HEAD_SIZE, lid_size);
    memcpy(place->gid, prefixes[prefix].bytes, known);
    memcpy(place->gid + known, bytes + HEAD_SIZE + lid_size, sizeof(place->gid) - known);
    return size;
}

static bool share_prefix(const uint8_t *a, const uint8_t *b, unsigned bits)
{
    return memcmp(a, b, bits / 8) == 0 &&
           (bits % 8 == 0 || (a[bits / 8] ^ b[bits / 8]) >> (8 - bits % 8) == 0);
}

verbs_kinship_t verbs_kinship(const verbs_port_t *port, const verbs_site_t *site)
{
    const verbs_place_t *ours = &verbs_port_site(port)->place;

    if (site->place.network != ours->network || site->by_cm != port->by_cm)
        return VERBS_OTHER_NETWORK;
    /* The first half of an InfiniBand GID is its subnet. */
    if (ours->network == VERBS_INFINIBAND)
        return share_prefix(ours->gid, site->place.gid, 64) ? VERBS_SAME_SUBNET
                                                            : VERBS_OTHER_NETWORK;
    return share_prefix(ours->gid, site->place.gid, port->prefix_bits) ? VERBS_SAME_SUBNET
                                                                       : VERBS_OTHER_SUBNET;
}

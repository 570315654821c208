#include "wire.h"

#include <ucs/sys/system.h>

#include <cstring>

namespace harness
{

std::string resealed(std::string packed)
{
    const uint16_t lengths[] = {(uint16_t)packed.size(), (uint16_t)~packed.size()};
    auto sum = (uint32_t)ucs_checksum(packed.data() + CHECKED_FROM, packed.size() - CHECKED_FROM);

    memcpy(&packed[LENGTH_AT], lengths, sizeof(lengths));
    memcpy(&packed[CHECKSUM_AT], &sum, sizeof(sum));
    return packed;
}

size_t section_at(const std::string &packed, uint8_t id)
{
    size_t at = HEADER_SIZE + uint8_t(packed.at(FIXED_SIZE_AT));

    while (uint8_t(packed.at(at)) != id) {
        uint16_t length;
        packed.copy((char *)&length, sizeof(length), at + 1);
        at += 3 + length;
    }
    return at + 3;
}

std::string forged(std::string packed, size_t at, char value)
{
    packed[at] = value;
    return resealed(packed);
}

std::string with_unknown_parts(std::string packed)
{
    auto section = [](char id, uint16_t length) {
        return id + std::string((const char *)&length, sizeof(length)) + std::string(length, id);
    };
    const std::string more_fixed = "later";

    packed.insert(HEADER_SIZE + (uint8_t)packed[FIXED_SIZE_AT], more_fixed + section(100, 300));
    packed[FIXED_SIZE_AT] = (char)(packed[FIXED_SIZE_AT] + more_fixed.size());
    return resealed(packed + section(101, 0));
}

std::string hello_bytes(const char *magic, uint64_t to, const std::string &body)
{
    ucs_hello_t hello = ucs_hello_make(0, to, 1, 1);

    memcpy(&hello.magic, magic, sizeof(hello.magic));
    hello.length = (uint16_t)(hello.length + body.size());
    return std::string((const char *)&hello, sizeof(hello)) + body;
}

} // namespace harness

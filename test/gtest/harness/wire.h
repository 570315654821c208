/* Addresses, keys and hellos as bytes, to play a forger or another release. */
#ifndef LANEWAY_TEST_WIRE_H
#define LANEWAY_TEST_WIRE_H

#include <ucs/net/hello.h>

#include <string>

namespace harness
{

/* The places of fields in packed addresses and keys. Later releases rely on the header's. */
constexpr size_t VERSION_AT = 3, LENGTH_AT = 4, CHECKSUM_AT = 8, CHECKED_FROM = 12;
constexpr size_t MAX_VERSION_AT = 12, FIXED_SIZE_AT = 13, HEADER_SIZE = 14;
constexpr size_t SECRET_AT = HEADER_SIZE + 8;
constexpr size_t KEY_LENGTH_AT = HEADER_SIZE + 16, KEY_ACCESS_AT = HEADER_SIZE + 24;

constexpr uint8_t TCP_SECTION = 3, KEY_SECTION = 63;

/* The place of a section's bytes, which must exist. Its id is 3 bytes before. */
size_t section_at(const std::string &packed, uint8_t id);

/* Mends the length and the checksum of an address or key that was changed. */
std::string resealed(std::string packed);

/* Changes one byte, and reseals. */
std::string forged(std::string packed, size_t at, char value);

/* As a later release might pack it: with a longer fixed part, and sections that are unknown. */
std::string with_unknown_parts(std::string packed);

/* This release's hello. `magic` is four letters. */
std::string hello_bytes(const char *magic, uint64_t to, const std::string &body);

} // namespace harness

#endif

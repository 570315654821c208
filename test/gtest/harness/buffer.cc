/* Patterns, guarded buffers, and the sizes worth testing. */
#include "harness.h"

#include <algorithm>
#include <set>

namespace harness
{

namespace
{

/* A prime, so that data moved by a multiple of a page or a fragment does not match. */
constexpr size_t PERIOD = 65521;
constexpr size_t GUARD_SIZE = 64;
constexpr uint8_t UNWRITTEN = 0xee;

/* Copying from a table keeps large buffers quick, also under the sanitizers. */
struct Tables {
    uint8_t pattern[PERIOD];
    uint8_t unwritten[PERIOD];

    Tables() noexcept
    {
        uint64_t state = 1;
        for (size_t i = 0; i < PERIOD; i++) {
            state = state * 6364136223846793005U + 1442695040888963407U;
            pattern[i] = (state >> 33) % UNWRITTEN;
            unwritten[i] = UNWRITTEN;
        }
    }
};

const Tables tables;

size_t pattern_start(uint64_t seed, size_t offset)
{
    return (seed % PERIOD * 7919 + offset) % PERIOD;
}

/* The index of the first byte that differs from the repeating table, or `size`. */
size_t first_difference(const uint8_t *data, size_t size, const uint8_t *table, size_t start)
{
    for (size_t done = 0; done < size; start = 0) {
        size_t length = std::min(size - done, PERIOD - start);
        if (memcmp(data + done, table + start, length) != 0) {
            return std::mismatch(data + done, data + done + length, table + start).first - data;
        }
        done += length;
    }
    return size;
}

} // namespace

void fill_pattern(void *data, size_t size, uint64_t seed, size_t offset)
{
    for (size_t done = 0, start = pattern_start(seed, offset); done < size; start = 0) {
        size_t length = std::min(size - done, PERIOD - start);
        memcpy(static_cast<uint8_t *>(data) + done, tables.pattern + start, length);
        done += length;
    }
}

testing::AssertionResult has_pattern(const void *data, size_t size, uint64_t seed, size_t offset)
{
    const auto *bytes = static_cast<const uint8_t *>(data);
    size_t index = first_difference(bytes, size, tables.pattern, pattern_start(seed, offset));
    if (index == size) {
        return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << "byte " << index << " of " << size << " is " << int{bytes[index]}
           << (bytes[index] == UNWRITTEN ? " (never written)" : "") << ", not "
           << int{tables.pattern[pattern_start(seed, offset + index)]};
}

Buffer::Buffer(size_t size) : storage_(size + 3 * GUARD_SIZE, UNWRITTEN), size_(size)
{
    static thread_local size_t made = 0;
    size_t misalignment = made++ * 13 % GUARD_SIZE;
    size_t shift = (misalignment - (uintptr_t)storage_.data()) % GUARD_SIZE;
    data_ = storage_.data() + GUARD_SIZE + shift;
}

Buffer Buffer::patterned(size_t size, uint64_t seed)
{
    Buffer buffer(size);
    fill_pattern(buffer.data(), size, seed);
    return buffer;
}

uint8_t *Buffer::data() const
{
    return data_;
}

size_t Buffer::size() const
{
    return size_;
}

testing::AssertionResult Buffer::guards_intact() const
{
    if (first_difference(data_ - GUARD_SIZE, GUARD_SIZE, tables.unwritten, 0) != GUARD_SIZE) {
        return testing::AssertionFailure() << "bytes before a buffer of " << size_ << " changed";
    }
    if (first_difference(data_ + size_, GUARD_SIZE, tables.unwritten, 0) != GUARD_SIZE) {
        return testing::AssertionFailure() << "bytes after a buffer of " << size_ << " changed";
    }
    return testing::AssertionSuccess();
}

testing::AssertionResult Buffer::holds(uint64_t seed, size_t length) const
{
    if (length > size_) {
        return testing::AssertionFailure() << length << " bytes in a buffer of " << size_;
    }
    size_t extra = length + first_difference(data_ + length, size_ - length, tables.unwritten, 0);
    if (extra != size_) {
        return testing::AssertionFailure() << "byte " << extra << " changed, past " << length;
    }
    testing::AssertionResult result = has_pattern(data_, length, seed);
    return result ? guards_intact() : result;
}

testing::AssertionResult Buffer::holds(uint64_t seed) const
{
    return holds(seed, size_);
}

std::vector<size_t> threshold_sizes(size_t largest)
{
    std::set<size_t> sizes;
    for (size_t power = 1; power <= largest; power *= 2) {
        size_t largest_header = power <= 64 * KiB ? 64 : 0;
        for (size_t header = 0; header <= largest_header && header < power; header += 8) {
            sizes.insert({power - header - 1, power - header, power - header + 1});
        }
    }
    return {sizes.begin(), sizes.end()};
}

std::vector<size_t> protocol_sizes()
{
    return {0, 8, 201, 3001, 20 * KiB + 3, 100 * KiB + 1, MiB + 7};
}

} // namespace harness

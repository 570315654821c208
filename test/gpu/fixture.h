/*
 * Runs a test body with a GPU in each rank, for each vendor. The GPU is the vendor's double, or
 * with LANEWAY_GPU_HARDWARE=VENDOR the real one. Tests that steer a double are then skipped.
 */
#ifndef LANEWAY_TEST_GPU_FIXTURE_H
#define LANEWAY_TEST_GPU_FIXTURE_H

#include "../doubles/control.h"
#include "app/app.h"

#include <harness/harness.h>
#include <ucs/stats/counters.h>

namespace gpu_test
{

using namespace harness;

bool on_hardware();
std::string path_of_double(const std::string &folder, const std::string &library);

/* One vendor's runtime in this process. Making it loads a double, but starts nothing. */
class Gpu
{
  public:
    /* `variant` is a vendor, or cuda-12, cuda-old or rocm-old. */
    explicit Gpu(const std::string &variant);

    void start();
    void stop();
    bool is(const std::string &vendor) const;
    bool is_double() const;

    /* The double's side. On hardware, these skip the test. */
    long count(const char *name) const;
    void reset_count(const char *name) const;
    void set_mode(const char *mode, bool is_on = true) const;
    void fail(const char *call, long times = GPU_DOUBLE_FOREVER, long skip = 0) const;
    void fail_randomly(const char *call, unsigned per_thousand) const;

    /* This vendor's name for a call. */
    const char *pick(const char *cuda, const char *rocm, const char *ze) const;
    const char *export_call() const;
    const char *import_call() const;
    const char *copy_call() const;

    const gpu_app_t &app;
    int devices = 0;

  private:
    const gpu_double_control_t &control() const;

    const gpu_double_control_t *control_ = nullptr;
};

enum class Kind {
    device = GPU_DEVICE,
    managed = GPU_MANAGED,
    pinned = GPU_PINNED,
    vmm = GPU_VMM,
    vmm_unshareable = GPU_VMM_UNSHAREABLE,
    vmm_fabric = GPU_VMM_FABRIC,
    pool = GPU_POOL,
    pool_shareable = GPU_POOL_SHAREABLE,
    pool_fabric = GPU_POOL_FABRIC,
    host
};

std::string name_of(Kind kind);

/* Whether Laneway moves such memory by device copies. */
bool is_copied(const Gpu &gpu, Kind kind);

/* An allocation whose data lies between guard bytes, at an odd offset from its base. */
class Block
{
  public:
    Block(const Gpu &gpu, Kind kind, size_t size);
    Block(const Block &) = delete;
    ~Block();

    uint8_t *data() const;
    size_t size() const;

    /* `position` is where the first byte lies in the seed's sequence. */
    Block &fill(uint64_t seed, size_t position = 0);
    Block &clear();
    std::vector<uint8_t> read() const;

    /* The first `length` bytes are the pattern, and nothing else was written. */
    testing::AssertionResult holds(uint64_t seed, size_t length, size_t position = 0) const;
    testing::AssertionResult holds(uint64_t seed) const;

  private:
    void copy(void *to, const void *from, size_t size) const;

    const Gpu &gpu_;
    Kind kind_;
    size_t size_;
    uint8_t *base_;
};

/* How far Laneway's counters have moved since this was made. */
class Counters
{
  public:
    Counters();
    uint64_t operator[](const std::string &name) const;

  private:
    std::map<std::string, uint64_t> start_;
};

ucs_status_ptr_t send(Rank &rank, const Block &block, ucp_tag_t tag = 1,
                      const ucp_request_param_t &param = NO_PARAM);
ucs_status_ptr_t receive(Rank &rank, const Block &block, ucp_tag_t tag = 1,
                         const ucp_request_param_t &param = NO_PARAM);

/* Every rank sends `out` to the next and receives `in`, and checks what arrived. */
void exchange(Rank &rank, Block &out, Block &in, uint64_t seed, Where where = {});

/* Rank 0 sends the block and rank 1 receives and checks it. Both then meet. */
void pass(Rank &rank, Block &block, uint64_t seed, Where where = {});

size_t occurrences(const std::string &text, const std::string &part);
size_t open_descriptors();

struct Setup {
    std::string vendor;
    Transport transport;
};

void PrintTo(const Setup &setup, std::ostream *stream);
std::string setup_name(const testing::TestParamInfo<Setup> &info);
std::vector<std::string> vendors();

/* Each vendor, or those named, over each of the transports self, shm and tcp4 that is named. */
std::vector<Setup> setups(const std::vector<std::string> &transport_names,
                          const std::string &vendor = "");

using GpuBody = std::function<void(Rank &, Gpu &)>;

class GpuTest : public testing::TestWithParam<Setup>
{
  protected:
    GpuTest();

    /*
     * Starts the GPU only after connecting, as a late application does. Afterwards nothing may have
     * been printed that the body did not take, and nothing may be left allocated or open.
     */
    void run(const GpuBody &body, Where where = {});

    bool over(const std::string &lane) const;

    Job job;
    std::string variant;
    bool starts_gpu = true;
    std::function<void(Rank &)> before_loading;
};

#define INSTANTIATE_GPU(suite, ...)                       \
    GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(suite); \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(setups(__VA_ARGS__)), setup_name)

} // namespace gpu_test

#endif
